/* What the generated function of a graph is written with, when its buffers are on a GPU.
 *
 * It only queues work on a stream, and waits where it must read a condition or a failed check.
 * After an error of the driver, which stays in the context, every macro does nothing. */
#ifndef TVMOPS_CUDA_HOST_H
#define TVMOPS_CUDA_HOST_H

#include <stddef.h>

#include "../runtime.h"

/* The driver's functions, in the order of `_FUNCTIONS` in launching.py. */
typedef struct {
  int (*load_module)(void **module, const void *image);
  int (*find_function)(void **function, void *module, const char *name);
  int (*set_attribute)(void *function, int attribute, int value);
  int (*launch)(void *function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                unsigned shared_bytes, void *stream, void **parameters, void **extra);
  int (*upload)(void *to, const void *from, size_t bytes, void *stream);
  int (*download)(void *to, const void *from, size_t bytes, void *stream);
  int (*copy)(void *to, const void *from, size_t bytes, void *stream);
  int (*fill)(void *to, unsigned char byte, size_t bytes, void *stream);
  int (*wait)(void *stream);
  /* Only the simulator has this. It confines the next launch to these buffers. */
  void (*bound)(void *const *starts, const int64_t *bytes, int count);
} tvmops_driver;

typedef struct {
  const tvmops_driver *driver;
  void *stream;
  void *const *constants;
  char *arena;
  int (*interrupted)(void);
  int64_t fault; /* the index that failed a check */
  int64_t error;
  int64_t salt, run, *sizes; /* as in tvmops_context */
} tvmops_device_context;

typedef struct {
  const char *image;
  void *module;
} tvmops_module;

typedef struct {
  tvmops_module *module;
  const char *name;
  unsigned threads, shared_bytes;
  const int64_t *buffer_bytes;
  /* With open sizes, this works out `buffer_bytes` from the sizes, which follow the `buffers`. */
  void (*measure)(void *const *sizes, int64_t *buffer_bytes);
  int buffers;
  int64_t most_blocks; /* of one launch */
  void *function; /* found at the first launch */
} tvmops_device_kernel;

enum { TVMOPS_MOST_SHARED_BYTES = 8 }; /* CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES */

#define TVMOPS_TRY(function, ...) \
  (void)(context->error || (context->error = context->driver->function(__VA_ARGS__)))

static inline void tvmops_launch_grid(tvmops_device_context *context, tvmops_device_kernel *kernel,
                                      unsigned blocks, void **args, int count) {
  if (context->driver->bound && !context->error) {
    int64_t measured[count + 1];
    if (kernel->measure) kernel->measure(args + count, measured);
    context->driver->bound(args, kernel->measure ? measured : kernel->buffer_bytes, count);
  }
  void *parameter = args;
  TVMOPS_TRY(launch, kernel->function, blocks, 1, 1, kernel->threads, 1, 1, kernel->shared_bytes,
             context->stream, &parameter, NULL);
}

/* With open sizes, a grid takes no launch or several. `args[count]` numbers their first blocks. */
__attribute__((unused, noinline)) static void tvmops_queue(tvmops_device_context *context,
                                                           tvmops_device_kernel *kernel,
                                                           int64_t blocks, void **args, int count) {
  if (!kernel->function) {
    void *function = NULL;
    if (!kernel->module->module)
      TVMOPS_TRY(load_module, &kernel->module->module, kernel->module->image);
    TVMOPS_TRY(find_function, &function, kernel->module->module, kernel->name);
    TVMOPS_TRY(set_attribute, function, TVMOPS_MOST_SHARED_BYTES, kernel->shared_bytes);
    if (context->error) return;
    kernel->function = function;
  }
  if (!kernel->measure) {
    tvmops_launch_grid(context, kernel, blocks, args, count);
    return;
  }
  for (int64_t first = 0; first < blocks; first += kernel->most_blocks) {
    args[count] = (void *)(intptr_t)first;
    unsigned taken = tvmops_min(blocks - first, kernel->most_blocks);
    tvmops_launch_grid(context, kernel, taken, args, kernel->buffers);
  }
}

#define TVMOPS_MODULE(name, file)                                                             \
  __asm__(".section .rodata\n.balign 64\n" #name "_image: .incbin \"" file "\"\n.previous"); \
  extern const char name##_image[] __attribute__((visibility("hidden")));                     \
  static tvmops_module name = {name##_image}

#define TVMOPS_DEFINE(name, module, function, threads, shared_bytes, ...) \
  tvmops_device_kernel name = {&module, function, threads, shared_bytes, (const int64_t[]){__VA_ARGS__}}

#define TVMOPS_DEFINE_OPEN(name, module, function, threads, shared_bytes, buffers, most, ...) \
  static void name##_measure(void *const *sizes, int64_t *bytes) { __VA_ARGS__ }              \
  tvmops_device_kernel name = {&module, function, threads, shared_bytes, NULL, name##_measure, buffers, most}

#define TVMOPS_KERNEL(name) extern tvmops_device_kernel name

#define TVMOPS_ENTRY(name) \
  __attribute__((visibility("default"))) int32_t name(tvmops_device_context *context, void *const *io)

#define TVMOPS_RUN(kernel, blocks, ...)                                           \
  do {                                                                            \
    void *args[] = {__VA_ARGS__, NULL};                                           \
    tvmops_queue(context, &kernel, blocks, args, sizeof args / sizeof *args - 1); \
  } while (0)

#define TVMOPS_READ(type, place)                                        \
  ({                                                                    \
    type value = 0;                                                     \
    TVMOPS_TRY(download, &value, place, sizeof value, context->stream); \
    TVMOPS_TRY(wait, context->stream);                                  \
    value;                                                              \
  })

/* The driver has read memory that is not pinned by the time that it returns. */
#define TVMOPS_WRITE(type, place, value) \
  TVMOPS_TRY(upload, place, &(type){value}, sizeof(type), context->stream)
#define TVMOPS_COPY(to, from, bytes) \
  do { if ((bytes) > 0) TVMOPS_TRY(copy, to, from, bytes, context->stream); } while (0)
#define TVMOPS_ZERO(to, bytes) \
  do { if ((bytes) > 0) TVMOPS_TRY(fill, to, 0, bytes, context->stream); } while (0)

/* `place` holds an index that was out of range, or INT64_MIN. */
#define TVMOPS_CHECK(number, place) \
  if ((context->fault = TVMOPS_READ(int64_t, place)) != INT64_MIN) return number

#endif
