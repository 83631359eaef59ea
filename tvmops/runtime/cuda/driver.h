/* The CUDA driver as host functions see it, and what one of their runs needs. */
#ifndef TVMOPS_CUDA_DRIVER_H
#define TVMOPS_CUDA_DRIVER_H

#include <stddef.h>

#include "../runtime.h"

typedef struct {
  _Alignas(128) uint64_t opaque[16];
} tvmops_tensor_map;

/* CUDA_KERNEL_NODE_PARAMS_v1 */
typedef struct {
  void *function;
  unsigned grid[3], block[3], shared_bytes;
  void **parameters, **extra;
} tvmops_launch_shape;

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
  int (*encode_map)(tvmops_tensor_map *, int type, unsigned rank, void *start, const int64_t *extents,
                    const int64_t *strides, const unsigned *box, const unsigned *steps,
                    int interleave, int swizzle, int promotion, int fill);
  int (*new_graph)(void **graph, unsigned flags);
  int (*add_launch)(void **node, void *graph, void *const *after, size_t count,
                    const tvmops_launch_shape *);
  int (*instantiate)(void **replay, void *graph, unsigned long long flags);
  int (*replay)(void *replay, void *stream);
  int (*destroy_graph)(void *graph);
  int (*destroy_replay)(void *replay);
  /* Only the simulator has this. It confines the next launch to these buffers. */
  void (*bound)(void *const *starts, const int64_t *bytes, int count);
} tvmops_driver;

typedef struct tvmops_queue tvmops_queue;

typedef struct {
  const tvmops_driver *driver;
  void *stream;
  void *const *constants;
  char *arena;
  int (*interrupted)(void);
  int64_t fault; /* the index that failed a check */
  int64_t error;
  int64_t salt, run, *sizes; /* as in tvmops_context */
  int64_t device, multiprocessors;
  int64_t captured;    /* whether the caller is capturing the stream into a graph of its own */
  tvmops_queue *queue; /* null at first, and kept from run to run until `tvmops_close_queue` */
} tvmops_device_context;

enum { TVMOPS_MOST_DEVICES = 16 };
enum { TVMOPS_CUDA_INVALID_VALUE = 1, TVMOPS_CUDA_NO_MEMORY = 2, TVMOPS_CUDA_NOT_CAPTURABLE = 900 };

#define TVMOPS_TRY(function, ...) \
  (void)(context->error || (context->error = context->driver->function(__VA_ARGS__)))

#endif
