/* Included ahead of a graph's generated function, this makes it time each of its kernels. */
#ifndef TVMOPS_PROFILE_H
#define TVMOPS_PROFILE_H

#include <time.h>

#include "host.h"

static inline int64_t tvmops_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* The clock of a kernel holds the nanoseconds spent in it, and how often it ran. */
#undef TVMOPS_KERNEL
#define TVMOPS_KERNEL(name)                  \
  void name(void *const *, void *, int64_t); \
  __attribute__((visibility("default"))) int64_t name##_clock[2]

#undef TVMOPS_RUN
#define TVMOPS_RUN(kernel, tasks, ...)                  \
  do {                                                  \
    void *const args[] = {__VA_ARGS__};                 \
    TVMOPS_ENTER;                                       \
    kernel##_clock[0] -= tvmops_nanoseconds();          \
    if (tasks == 1) kernel(args, context->scratch, 0);  \
    else context->launch(context, kernel, args, tasks); \
    kernel##_clock[0] += tvmops_nanoseconds();          \
    kernel##_clock[1]++;                                \
  } while (0)

#endif
