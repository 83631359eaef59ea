/* A library's kernels: how one is loaded, and what the driver is given to launch it. */
#ifndef TVMOPS_CUDA_KERNELS_H
#define TVMOPS_CUDA_KERNELS_H

#include <string.h>

#include "driver.h"

typedef struct {
  const char *image;
  void *loaded[TVMOPS_MOST_DEVICES];
} tvmops_module;

/* Boxes of a buffer, for the bulk copy engine, as `Boxes.numbers` in schedules/cuda/boxes.py. */
typedef struct {
  int64_t buffer, offset, element_bytes, lines, extents[4], strides[3];
} tvmops_boxes;

typedef struct {
  tvmops_module *module;
  const char *name;
  unsigned threads, shared_bytes;
  int buffers, maps;
  /* If not 0, its blocks stay for all the work, in clusters of so many, one to a multiprocessor. */
  int cluster;
  int64_t most_blocks; /* of one launch, with open sizes */
  /* Fills in the bytes of each buffer, and then the boxes of each map. */
  void (*measure)(void *const *sizes, int64_t *numbers);
  void *function[TVMOPS_MOST_DEVICES]; /* found at the first launch */
} tvmops_device_kernel;

#define TVMOPS_MODULE(name, file)                                                             \
  __asm__(".section .rodata\n.balign 64\n" #name "_image: .incbin \"" file "\"\n.previous"); \
  extern const char name##_image[] __attribute__((visibility("hidden")));                     \
  static tvmops_module name = {name##_image}

#define TVMOPS_DEFINE(name, module, function, threads, shared, buffers, maps, cluster, most, ...) \
  static void name##_measure(void *const *sizes, int64_t *numbers) { (void)sizes; __VA_ARGS__ }   \
  tvmops_device_kernel name = {&module, function, threads, shared,        buffers,                \
                               maps,    cluster,  most,    name##_measure}

#define TVMOPS_KERNEL(name) extern tvmops_device_kernel name

static inline void tvmops_load_kernel(tvmops_device_context *context, tvmops_device_kernel *kernel,
                                      const char *image) {
  enum { MOST_SHARED_BYTES = 8 }; /* CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES */
  void *function = NULL, **module = &kernel->module->loaded[context->device];
  if (!*module) TVMOPS_TRY(load_module, module, image);
  TVMOPS_TRY(find_function, &function, *module, kernel->name);
  TVMOPS_TRY(set_attribute, function, MOST_SHARED_BYTES, kernel->shared_bytes);
  if (!context->error) kernel->function[context->device] = function;
}

/* A box is lines of 128 bytes, which land swizzled. What lies outside the extents reads as 0. */
static inline void tvmops_encode_map(tvmops_device_context *context, tvmops_tensor_map *map,
                                     const tvmops_boxes *boxes, void *const *args) {
  enum { UINT16 = 1, UINT32 = 2, SWIZZLE_128_BYTES = 3, PROMOTE_128_BYTES = 2 };
  const unsigned box[] = {128 / boxes->element_bytes, boxes->lines, 1, 1}, steps[] = {1, 1, 1, 1};
  for (int n = 0; n < 4; n++)
    if (boxes->extents[n] > INT32_MAX) context->error = TVMOPS_CUDA_INVALID_VALUE;
  TVMOPS_TRY(encode_map, map, boxes->element_bytes == 2 ? UINT16 : UINT32, 4,
             (char *)args[boxes->buffer] + boxes->offset, boxes->extents, boxes->strides, box, steps,
             0, SWIZZLE_128_BYTES, PROMOTE_128_BYTES, 0);
}

/* On the stream, or else into `graph` after its `last` node. The parameter is the kernel's maps,
 * and then its `count` arguments: buffers, open sizes, and the number of the first block. */
static inline void tvmops_start_kernel(tvmops_device_context *context, tvmops_device_kernel *kernel,
                                       unsigned blocks, void *const *args, int count, void *graph,
                                       void **last) {
  if (!kernel->function[context->device]) tvmops_load_kernel(context, kernel, kernel->module->image);
  int64_t numbers[kernel->buffers + kernel->maps * sizeof(tvmops_boxes) / sizeof(int64_t)];
  tvmops_tensor_map maps[kernel->maps + count * sizeof *args / sizeof(tvmops_tensor_map) + 1];
  if (kernel->maps || context->driver->bound) kernel->measure(args + kernel->buffers, numbers);
  for (int n = 0; n < kernel->maps; n++) {
    const tvmops_boxes *boxes = (tvmops_boxes *)(numbers + kernel->buffers) + n;
    maps[n] = (tvmops_tensor_map){0}; /* for an empty buffer, which has no address and is not read */
    if (numbers[boxes->buffer]) tvmops_encode_map(context, &maps[n], boxes, args);
  }
  memcpy(maps + kernel->maps, args, count * sizeof *args);
  if (context->error) return;
  if (context->driver->bound) context->driver->bound(args, numbers, kernel->buffers);
  void *parameter = maps, *function = kernel->function[context->device];
  if (!graph) {
    TVMOPS_TRY(launch, function, blocks, 1, 1, kernel->threads, 1, 1, kernel->shared_bytes,
               context->stream, &parameter, NULL);
    return;
  }
  void *const before = *last;
  const tvmops_launch_shape shape = {
      function, {blocks, 1, 1}, {kernel->threads, 1, 1}, kernel->shared_bytes, &parameter, NULL};
  TVMOPS_TRY(add_launch, last, graph, before ? &before : NULL, before != NULL, &shape);
}

#endif
