// The driver's graphs, as built from launches or captured from a stream. Each is a list of steps.
#pragma once
#include <memory>

#include "handles.h"

namespace sim {

using Step = std::function<Result()>;
using Graph = std::vector<Step>;

inline std::map<uintptr_t, Graph> graphs, replays;
inline std::map<const void *, Graph> captures;  // by their streams

inline Result on_stream(const void *stream, const Step &step) {
  if (!captures.count(stream)) return step();
  captures[stream].push_back(step);
  return SUCCESS;
}

// As in the strictest mode of capture, which PyTorch uses.
#define NEED_NO_CAPTURE() \
  if (!captures.empty())  \
  return refuse(CAPTURE_UNSUPPORTED, "%s is not permitted while a stream is captured", __func__)

}  // namespace sim

#pragma GCC visibility push(default)
namespace sim {
extern "C" {

Result cuStreamIsCapturing(void *stream, int *status) {
  ENTER_CONTEXT();
  *status = captures.count(stream);
  return SUCCESS;
}

Result cuStreamBeginCapture_v2(void *stream, int) {
  ENTER_CONTEXT();
  if (!stream) return refuse(CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured");
  captures[stream] = {};
  return SUCCESS;
}

Result cuStreamEndCapture(void *stream, uintptr_t *graph) {
  ENTER_CONTEXT();
  NEED_HANDLE(captures, stream);
  graphs[*graph = ++handles] = captures.extract(stream).mapped();
  return SUCCESS;
}

// The graph that is being captured owns the memory.
Result cuMemAllocAsync(char **start, size_t bytes, void *stream) {
  ENTER_CONTEXT();
  NEED_HANDLE(captures, stream);
  if (!bytes || !(*start = allocate(bytes, pushed_devices.back())))
    return refuse(OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
  std::shared_ptr<char> block(*start, release);
  return on_stream(stream, [=] { return memset(block.get(), POISON, bytes), SUCCESS; });
}

Result cuMemFreeAsync(char *, void *stream) {
  ENTER_CONTEXT();
  NEED_HANDLE(captures, stream);
  return SUCCESS;
}

Result cuGraphCreate(uintptr_t *graph, unsigned) {
  ENTER_CONTEXT();
  graphs[*graph = ++handles] = {};
  return SUCCESS;
}

Result cuGraphInstantiateWithFlags(uintptr_t *replay, uintptr_t graph, unsigned long long) {
  ENTER_CONTEXT();
  NEED_HANDLE(graphs, graph);
  replays[*replay = ++handles] = graphs[graph];
  return SUCCESS;
}

Result cuGraphLaunch(uintptr_t replay, void *stream) {
  ENTER_CONTEXT();
  NEED_HANDLE(replays, replay);
  if (captures.count(stream)) return refuse(CAPTURE_UNSUPPORTED, "a replay cannot be captured");
  for (const Step &step : replays[replay])
    if (Result result = step()) return result;
  return SUCCESS;
}

Result cuGraphDestroy(uintptr_t graph) {
  ENTER();
  NEED_HANDLE(graphs, graph);
  graphs.erase(graph);
  return SUCCESS;
}

Result cuGraphExecDestroy(uintptr_t replay) {
  ENTER();
  NEED_HANDLE(replays, replay);
  replays.erase(replay);
  return SUCCESS;
}

// How many graphs are instantiated, for tests.
int tvmops_sim_replays() { return replays.size(); }

}  // extern "C"
}  // namespace sim
#pragma GCC visibility pop
