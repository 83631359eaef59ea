/* What the generated function of a graph is written with. */
#ifndef TVMOPS_HOST_H
#define TVMOPS_HOST_H

#include <string.h>

#include "runtime.h"

#ifdef TVMOPS_TVM_HOOKS
/* Kernels from TVM's own schedules find the pool through this: see tvm_hooks.c. */
extern _Thread_local const tvmops_context *tvmops_current;
#define TVMOPS_ENTER tvmops_current = context
#else
#define TVMOPS_ENTER (void)0
#endif

#define TVMOPS_KERNEL(name) void name(void *const *, void *, int64_t)

#define TVMOPS_ENTRY(name) \
  __attribute__((visibility("default"))) int32_t name(tvmops_context *context, void *const *io)

#define TVMOPS_RUN(kernel, tasks, ...)                  \
  do {                                                  \
    void *const args[] = {__VA_ARGS__};                 \
    TVMOPS_ENTER;                                       \
    if (tasks == 1) kernel(args, context->scratch, 0);  \
    else context->launch(context, kernel, args, tasks); \
  } while (0)

/* The only ways in which generated code touches what a buffer holds. */
#define TVMOPS_READ(type, place) (*(const type *)(place))
#define TVMOPS_WRITE(type, place, value) (void)(*(type *)(place) = (value))
#define TVMOPS_COPY(to, from, bytes) (void)memcpy(to, from, bytes)
#define TVMOPS_ZERO(to, bytes) (void)memset(to, 0, bytes)

/* `place` holds an index that was out of range, or INT64_MIN. */
#define TVMOPS_CHECK(number, place) \
  if ((context->fault = TVMOPS_READ(int64_t, place)) != INT64_MIN) return number

#endif
