/* Collects launches until the host does something else. A batch that keeps coming back, with the
 * same addresses and sizes, is made into a CUDA graph and replayed in one call. */
#ifndef TVMOPS_CUDA_QUEUE_H
#define TVMOPS_CUDA_QUEUE_H

#include <stdlib.h>

#include "kernels.h"

enum { TVMOPS_QUEUE_WORDS = 4096, TVMOPS_KNOWN_BATCHES = 32 };
/* Making a graph costs what a few runs would save, and replaying one what a few launches cost. */
enum { TVMOPS_REPLAYED_FROM_RUN = 3, TVMOPS_FEWEST_REPLAYED = 4 };

typedef struct {
  void **words, *replay;
  int64_t length, runs, last_run;
} tvmops_batch;

/* A launch is its kernel, its blocks, the count of its arguments, and those. */
struct tvmops_queue {
  int64_t length, launches, runs;
  tvmops_batch known[TVMOPS_KNOWN_BATCHES];
  void *words[TVMOPS_QUEUE_WORDS];
};

static inline void tvmops_forget_batch(const tvmops_driver *driver, tvmops_batch *batch) {
  if (batch->replay) driver->destroy_replay(batch->replay); /* a replay under way still ends */
  free(batch->words);
  *batch = (tvmops_batch){0};
}

static inline void tvmops_close_queue(const tvmops_driver *driver, tvmops_queue *queue) {
  for (int n = 0; queue && n < TVMOPS_KNOWN_BATCHES; n++) tvmops_forget_batch(driver, &queue->known[n]);
  free(queue);
}

/* What is known of the waiting launches. If they are new, they take the stalest batch's place. */
static inline tvmops_batch *tvmops_recall(const tvmops_driver *driver, tvmops_queue *queue) {
  const size_t bytes = queue->length * sizeof *queue->words;
  tvmops_batch *stalest = queue->known;
  for (tvmops_batch *batch = stalest; batch < queue->known + TVMOPS_KNOWN_BATCHES; batch++) {
    if (batch->length == queue->length && !memcmp(batch->words, queue->words, bytes)) return batch;
    if (batch->last_run < stalest->last_run) stalest = batch;
  }
  tvmops_forget_batch(driver, stalest);
  if (!(stalest->words = malloc(bytes))) return NULL;
  memcpy(stalest->words, queue->words, bytes);
  stalest->length = queue->length;
  return stalest;
}

__attribute__((unused, noinline)) static void tvmops_start_all(tvmops_device_context *context,
                                                               void *graph) {
  void *last = NULL, **at = context->queue->words, **end = at + context->queue->length;
  for (; at < end; at += 3 + (intptr_t)at[2])
    tvmops_start_kernel(context, at[0], (intptr_t)at[1], at + 3, (intptr_t)at[2], graph, &last);
}

__attribute__((unused, noinline)) static void tvmops_flush(tvmops_device_context *context) {
  tvmops_queue *queue = context->queue;
  if (!queue) return;
  const int replayable = queue->launches >= TVMOPS_FEWEST_REPLAYED && !context->captured;
  tvmops_batch *batch = replayable ? tvmops_recall(context->driver, queue) : NULL;
  if (batch) batch->last_run = ++queue->runs;
  if (batch && ++batch->runs == TVMOPS_REPLAYED_FROM_RUN) {
    void *graph = NULL;
    TVMOPS_TRY(new_graph, &graph, 0);
    tvmops_start_all(context, graph);
    TVMOPS_TRY(instantiate, &batch->replay, graph, 0);
    if (graph) context->driver->destroy_graph(graph);
  }
  if (batch && batch->replay) TVMOPS_TRY(replay, batch->replay, context->stream);
  else tvmops_start_all(context, NULL);
  queue->length = queue->launches = 0;
}

static inline void tvmops_append(tvmops_device_context *context, tvmops_device_kernel *kernel,
                                 intptr_t blocks, void **args, intptr_t count) {
  if (!context->queue && !(context->queue = calloc(1, sizeof(tvmops_queue))))
    context->error = TVMOPS_CUDA_NO_MEMORY;
  if (context->error) return;
  tvmops_queue *queue = context->queue;
  if (queue->length + 3 + count > TVMOPS_QUEUE_WORDS) tvmops_flush(context);
  void **at = queue->words + queue->length;
  at[0] = kernel, at[1] = (void *)blocks, at[2] = (void *)count;
  memcpy(at + 3, args, count * sizeof *args);
  queue->length += 3 + count, queue->launches++;
}

/* With open sizes, a grid takes no launch or several. The last argument numbers their first blocks. */
__attribute__((unused, noinline)) static void tvmops_enqueue(tvmops_device_context *context,
                                                             tvmops_device_kernel *kernel,
                                                             int64_t blocks, void **args, int count) {
  int64_t most = kernel->most_blocks;
  if (kernel->cluster) {
    const int64_t clusters = tvmops_max(context->multiprocessors / kernel->cluster, 1);
    most = blocks = tvmops_min(blocks, clusters * kernel->cluster);
  }
  for (int64_t first = 0; first < blocks; first += most) {
    args[count - 1] = (void *)(intptr_t)first;
    tvmops_append(context, kernel, tvmops_min(blocks - first, most), args, count);
  }
}

#endif
