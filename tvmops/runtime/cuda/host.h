/* What the generated function of a graph is written with, when its buffers are on a GPU.
 *
 * It only queues work on a stream, and waits where it must read a condition or a failed check.
 * After an error of the driver, which stays in the context, every macro does nothing. */
#ifndef TVMOPS_CUDA_HOST_H
#define TVMOPS_CUDA_HOST_H

#include "queue.h"

#define TVMOPS_ENTRY(name) TVMOPS_FLUSHED_ENTRY(name) /* which expands a macro in the name */
#define TVMOPS_FLUSHED_ENTRY(name)                                                                 \
  static int32_t name##_steps(tvmops_device_context *context, void *const *io);                    \
  __attribute__((visibility("default"))) int32_t name(tvmops_device_context *context, void *const *io) { \
    const int32_t status = name##_steps(context, io);                                              \
    tvmops_flush(context);                                                                         \
    return status;                                                                                 \
  }                                                                                                \
  static int32_t name##_steps(tvmops_device_context *context, void *const *io)

/* Once in a library whose contexts are kept by Python. */
#define TVMOPS_CLOSER                                                                     \
  __attribute__((visibility("default"))) void tvmops_close(tvmops_device_context *context) { \
    tvmops_close_queue(context->driver, context->queue);                                  \
  }

#define TVMOPS_RUN(kernel, blocks, ...)                                         \
  do {                                                                          \
    void *args[] = {__VA_ARGS__, NULL};                                         \
    tvmops_enqueue(context, &kernel, blocks, args, sizeof args / sizeof *args); \
  } while (0)

#define TVMOPS_IN_TURN(...) (tvmops_flush(context), TVMOPS_TRY(__VA_ARGS__))

/* A captured graph would replay this without the host. */
#define TVMOPS_WITH_HOST(...)                                                                    \
  ((void)(context->captured && !context->error && (context->error = TVMOPS_CUDA_NOT_CAPTURABLE)), \
   TVMOPS_IN_TURN(__VA_ARGS__))

#define TVMOPS_READ(type, place)                                              \
  ({                                                                          \
    type value = 0;                                                           \
    TVMOPS_WITH_HOST(download, &value, place, sizeof value, context->stream); \
    TVMOPS_TRY(wait, context->stream);                                        \
    value;                                                                    \
  })

/* The driver has read memory that is not pinned by the time that it returns. */
#define TVMOPS_WRITE(type, place, value) \
  TVMOPS_WITH_HOST(upload, place, &(type){value}, sizeof(type), context->stream)
#define TVMOPS_COPY(to, from, bytes) \
  do { if ((bytes) > 0) TVMOPS_IN_TURN(copy, to, from, bytes, context->stream); } while (0)
#define TVMOPS_ZERO(to, bytes) \
  do { if ((bytes) > 0) TVMOPS_IN_TURN(fill, to, 0, bytes, context->stream); } while (0)

/* `place` holds an index that was out of range, or INT64_MIN. */
#define TVMOPS_CHECK(number, place) \
  if ((context->fault = TVMOPS_READ(int64_t, place)) != INT64_MIN) return number

#endif
