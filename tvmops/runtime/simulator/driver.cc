// A stand-in for the part of libcuda that our host code calls. Every call is done when it returns.
#include <dlfcn.h>
#include <elf.h>

#include <optional>
#include <utility>

#include "bulk_copies.h"
#include "graphs.h"
#include "warpgroups.h"

using namespace sim;

namespace {

thread_local std::optional<std::vector<Bound>> next_bounds;

// CUDA_KERNEL_NODE_PARAMS_v1
struct LaunchShape {
  uintptr_t function;
  unsigned grid[3], block[3], shared_bytes;
  void **parameters, **extra;
};

[[noreturn]] void trap(const char *what) { fault(LAUNCH_FAILED, "%s", what); }

HopperHooks hopper_hooks() {
  return {start_barrier, arrive,       await_phase,     [] { await_copies(-1); }, publish_shared,
          copy_box,      copy_bulk,    store_box,       await_stores,             begin_products,
          start_product, commit_products, await_products};
}

// Null on failure. `unique` differs among the libraries that are loaded at one time.
void *open_library(const void *bytes, size_t size, uintptr_t unique) {
  int file = memfd_create("tvmops-sim", MFD_CLOEXEC);
  if (file < 0) return nullptr;
  // dlopen takes a path that it has seen for the same library, and descriptors are reused.
  // So each library spells its path in a way of its own.
  std::string path = "/proc/self/fd/";
  for (; unique; unique >>= 1) path += unique & 1 ? "./" : "/";
  path += std::to_string(file);
  bool written = write(file, bytes, size) == ssize_t(size);
  void *library = written ? dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
  close(file);
  return library;
}

Result launch_step(const LaunchShape &shape, const std::optional<std::vector<Bound>> &bounds,
                   Step &step) {
  NEED_HANDLE(functions, shape.function);
  const Function function = functions[shape.function];
  const char *name = function.name.c_str();
  const unsigned blocks = shape.grid[0], size = shape.block[0], cluster = function.kernel->cluster;
  const unsigned max_threads = std::min(function.kernel->max_threads, MAX_THREADS / cluster);
  if (function.module->device != pushed_devices.back())
    return refuse(INVALID_HANDLE, "kernel %s was loaded on another device", name);
  if (shape.grid[1] != 1 || shape.grid[2] != 1 || shape.block[1] != 1 || shape.block[2] != 1)
    return refuse(INVALID_VALUE, "kernel %s: the grid and the block must have one dimension", name);
  if (blocks < 1 || blocks > INT32_MAX)
    return refuse(INVALID_VALUE, "kernel %s: a grid has 1 to %d blocks, not %u", name, INT32_MAX,
                  blocks);
  if (blocks % cluster || cluster > MAX_CLUSTER)
    return refuse(INVALID_VALUE, "kernel %s: %u blocks make no clusters of %u", name, blocks, cluster);
  if (size < 1 || size > max_threads)
    return refuse(INVALID_VALUE, "kernel %s: its block has 1 to %u threads, not %u", name,
                  max_threads, size);
  if (shape.shared_bytes > function.max_shared)
    return refuse(INVALID_VALUE,
                  "kernel %s: %u bytes of shared memory are over its limit of %u, which "
                  "cuFuncSetAttribute raises up to %u",
                  name, shape.shared_bytes, function.max_shared, MAX_SHARED);
  if (shape.extra || !shape.parameters || !shape.parameters[0])
    return refuse(INVALID_VALUE, "kernel %s: kernelParams[0] must point to its arguments", name);
  std::vector<char *> given((function.kernel->argument_bytes + 7) / 8);
  memcpy(given.data(), shape.parameters[0], function.kernel->argument_bytes);
  step = [=, shared_size = shape.shared_bytes] {
    NEED_HANDLE(functions, shape.function);
    std::vector<char *> arguments = given;
    std::optional<Separation> separation;
    if (bounds) {
      for (const Bound &bound : *bounds) { NEED_MEMORY(bound.start, bound.bytes); }
      open_only(*bounds);
      separation.emplace(arguments);
    } else {
      open_everything();
    }
    position = {0, 0, size * cluster, blocks / cluster, cluster};
    open_shared(shared_size);
    launch.name = function.name.c_str(), launch.kernel = function.kernel;
    launch.image = function.module->image, launch.arguments = arguments.data();
    run_grid();
    return launch.result ? refuse(launch.result, "%s", launch.report) : SUCCESS;
  };
  return SUCCESS;
}

Result copy_on(void *stream, void *to, const void *from, size_t bytes) {
  return on_stream(stream, [=] { return bytes && memmove(to, from, bytes), SUCCESS; });
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Result cuInit(unsigned flags) {
  std::lock_guard<std::mutex> guard(lock);
  if (flags) return refuse(INVALID_VALUE, "cuInit takes the flags 0, not %u", flags);
  initialized = true;
  return SUCCESS;
}

Result cuGetErrorString(int result, const char **text) {
  *text = result == SUCCESS       ? "no error"
          : result == last_result ? last_report
                                  : "CUDA simulation: no report is kept of this error";
  return SUCCESS;
}

Result cuDriverGetVersion(int *version) {
  *version = 13000;
  return SUCCESS;
}

Result cuDeviceGetCount(int *count) {
  ENTER();
  *count = DEVICES;
  return SUCCESS;
}

Result cuDeviceGet(int *device, int ordinal) {
  ENTER();
  NEED_DEVICE(ordinal);
  *device = ordinal;
  return SUCCESS;
}

Result cuDeviceGetName(char *name, int length, int device) {
  ENTER();
  NEED_DEVICE(device);
  if (length < 1) return refuse(INVALID_VALUE, "a name does not fit in %d bytes", length);
  snprintf(name, length, "cuda-sim (a simulation of sm_%d on the CPU)", CAPABILITY);
  return SUCCESS;
}

Result cuDeviceGetAttribute(int *value, int attribute, int device) {
  ENTER();
  NEED_DEVICE(device);
  switch (attribute) {  // CUdevice_attribute
    case 1: *value = MAX_THREADS; break;
    case 8: *value = DEFAULT_SHARED; break;
    case 10: *value = 32; break;         // lanes of a warp
    case 16: *value = 4; break;          // multiprocessors: few, so that blocks take turns
    case 38: *value = 50 << 20; break;   // bytes of L2 cache
    case 39: *value = 2048; break;       // threads of a multiprocessor
    case 75: *value = CAPABILITY / 10; break;
    case 76: *value = CAPABILITY % 10; break;
    case 81: *value = MAX_SHARED + 1024; break;  // shared memory of a multiprocessor
    case 97: *value = MAX_SHARED; break;
    default: return refuse(INVALID_VALUE, "the device attribute %d is not simulated", attribute);
  }
  return SUCCESS;
}

Result cuDevicePrimaryCtxRetain(void **retained, int device) {
  ENTER();
  NEED_DEVICE(device);
  *retained = &contexts[device];
  return SUCCESS;
}

Result cuCtxPushCurrent_v2(void *pushed) {
  ENTER();
  const uintptr_t device = uintptr_t(pushed) - uintptr_t(contexts);
  if (device >= DEVICES) return refuse(INVALID_CONTEXT, "%p is not a device's context", pushed);
  pushed_devices.push_back(device);
  return SUCCESS;
}

Result cuCtxPopCurrent_v2(void **popped) {
  ENTER_CONTEXT();
  if (popped) *popped = &contexts[pushed_devices.back()];
  pushed_devices.pop_back();
  return SUCCESS;
}

Result cuCtxSynchronize() {
  ENTER_CONTEXT();
  return SUCCESS;
}

Result cuMemAlloc_v2(char **start, size_t bytes) {
  ENTER_CONTEXT();
  NEED_NO_CAPTURE();
  if (!bytes) return refuse(INVALID_VALUE, "cuMemAlloc cannot allocate 0 bytes");
  *start = allocate(bytes, pushed_devices.back());
  return *start ? SUCCESS : refuse(OUT_OF_MEMORY, "out of memory for %zu bytes", bytes);
}

Result cuMemFree_v2(char *start) {
  ENTER();
  if (!start || release(start)) return SUCCESS;
  return refuse(INVALID_VALUE, "no allocation starts at %p", static_cast<void *>(start));
}

Result cuMemcpyHtoDAsync_v2(char *to, const void *from, size_t bytes, void *stream) {
  ENTER_CONTEXT();
  NEED_MEMORY(to, bytes);
  return copy_on(stream, to, from, bytes);
}

Result cuMemcpyDtoHAsync_v2(void *to, const char *from, size_t bytes, void *stream) {
  ENTER_CONTEXT();
  NEED_MEMORY(from, bytes);
  return copy_on(stream, to, from, bytes);
}

Result cuMemcpyDtoDAsync_v2(char *to, const char *from, size_t bytes, void *stream) {
  ENTER_CONTEXT();
  NEED_MEMORY(to, bytes);
  NEED_MEMORY(from, bytes);
  return copy_on(stream, to, from, bytes);
}

Result cuMemsetD8Async(char *to, unsigned char value, size_t bytes, void *stream) {
  ENTER_CONTEXT();
  NEED_MEMORY(to, bytes);
  return on_stream(stream, [=] { return bytes && memset(to, value, bytes), SUCCESS; });
}

Result cuStreamSynchronize(void *) {
  ENTER_CONTEXT();
  NEED_NO_CAPTURE();
  return SUCCESS;
}

Result cuStreamWaitEvent(void *, uintptr_t event, unsigned) {
  ENTER_CONTEXT();
  NEED_HANDLE(events, event);
  return SUCCESS;
}

Result cuEventCreate(uintptr_t *event, unsigned) {
  ENTER_CONTEXT();
  events.insert(*event = ++handles);
  return SUCCESS;
}

Result cuEventRecord(uintptr_t event, void *) {
  ENTER_CONTEXT();
  NEED_HANDLE(events, event);
  return SUCCESS;
}

Result cuEventSynchronize(uintptr_t event) {
  ENTER();
  NEED_HANDLE(events, event);
  return SUCCESS;
}

Result cuEventDestroy_v2(uintptr_t event) {
  ENTER();
  NEED_HANDLE(events, event);
  events.erase(event);
  return SUCCESS;
}

Result cuEventElapsedTime(float *, uintptr_t, uintptr_t) {
  return refuse(NOT_SUPPORTED, "a simulation is never timed; measure on a GPU");
}

Result cuModuleLoadData(uintptr_t *handle, const void *bytes) {
  ENTER_CONTEXT();
  const char *remedy = "build the kernels again for cuda-sim";
  Elf64_Ehdr header = {};
  if (bytes && !strncmp(static_cast<const char *>(bytes), ELFMAG, SELFMAG))
    memcpy(&header, bytes, sizeof header);
  if (header.e_type != ET_DYN)
    return refuse(INVALID_IMAGE, "this is no image of the simulator; %s", remedy);
  // The call gives no size, but the linker puts the table of sections last.
  size_t size = header.e_shoff + size_t(header.e_shnum) * header.e_shentsize;
  Module &module = modules[++handles];
  module.library = open_library(bytes, size, uintptr_t(&module));
  void *entry = module.library ? dlsym(module.library, "tvmops_sim_image") : nullptr;
  Image *image = entry ? reinterpret_cast<Image *(*)()>(entry)() : nullptr;
  if (!image || image->version != VERSION) {
    const char *why = image ? "it is of another version" : dlerror();
    refuse(INVALID_IMAGE, "cannot load the image (%s); %s", why ? why : strerror(errno), remedy);
    if (module.library) dlclose(module.library);
    modules.erase(handles);
    return INVALID_IMAGE;
  }
  image->hooks = {&position,  shared_bytes + SHARED_MARGIN, check<READ>, check<WRITE>, check<UPDATE>,
                  misaligned, trap, barrier, exchange, load_matrices, multiply,
                  copy_async, commit_copies, await_copies, hopper_hooks()};
  module.image = image, module.device = pushed_devices.back();
  *handle = handles;
  return SUCCESS;
}

Result cuModuleUnload(uintptr_t handle) {
  ENTER();
  NEED_HANDLE(modules, handle);
  Module &module = modules[handle];
  for (auto entry = functions.begin(); entry != functions.end();)
    entry = entry->second.module == &module ? functions.erase(entry) : std::next(entry);
  dlclose(module.library);
  modules.erase(handle);
  return SUCCESS;
}

Result cuModuleGetFunction(uintptr_t *function, uintptr_t handle, const char *name) {
  ENTER();
  NEED_HANDLE(modules, handle);
  Module &module = modules[handle];
  void *kernel = dlsym(module.library, (std::string("tvmops_sim_kernel_") + name).c_str());
  if (!kernel) return refuse(NOT_FOUND, "the module has no kernel named %s", name);
  for (auto &[known, entry] : functions)
    if (entry.kernel == kernel) return *function = known, SUCCESS;
  functions[*function = ++handles] = {&module, static_cast<Kernel *>(kernel), name, DEFAULT_SHARED};
  return SUCCESS;
}

Result cuFuncSetAttribute(uintptr_t function, int attribute, int value) {
  enum { MAX_DYNAMIC_SHARED = 8, PREFERRED_CARVEOUT = 9 };
  ENTER();
  NEED_HANDLE(functions, function);
  if (attribute == PREFERRED_CARVEOUT && value >= -1 && value <= 100) return SUCCESS;
  if (attribute != MAX_DYNAMIC_SHARED)
    return refuse(INVALID_VALUE, "the function attribute %d cannot be set to %d", attribute, value);
  if (unsigned(value) > MAX_SHARED)
    return refuse(INVALID_VALUE, "a block has at most %u bytes of shared memory, not %d", MAX_SHARED,
                  value);
  functions[function].max_shared = value;
  return SUCCESS;
}

// Narrows the global memory of this host thread's next launch. Reports number the ranges from 0.
void tvmops_sim_bound(void *const *starts, const int64_t *bytes, int count) {
  next_bounds.emplace();
  for (int i = 0; i < count; i++)
    if (bytes[i]) next_bounds->push_back({static_cast<char *>(starts[i]), bytes[i], i});
}

Result cuLaunchKernel(uintptr_t function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                      unsigned block_size, unsigned block_y, unsigned block_z, unsigned shared_size,
                      void *stream, void **parameters, void **extra) {
  auto bounds = std::exchange(next_bounds, std::nullopt);
  ENTER_CONTEXT();
  Step step;
  const LaunchShape shape = {function,    {blocks, grid_y, grid_z}, {block_size, block_y, block_z},
                             shared_size, parameters,               extra};
  if (Result result = launch_step(shape, bounds, step)) return result;
  return on_stream(stream, step);
}

// Only a chain is simulated: a node's handle is its place in the graph, from 1.
Result cuGraphAddKernelNode(uintptr_t *node, uintptr_t graph, const uintptr_t *after, size_t count,
                            const LaunchShape *shape) {
  auto bounds = std::exchange(next_bounds, std::nullopt);
  ENTER_CONTEXT();
  NEED_HANDLE(graphs, graph);
  Graph &steps = graphs[graph];
  if (count != !steps.empty() || (count && *after != steps.size()))
    return refuse(NOT_SUPPORTED, "race: a node does not wait for the one before it");
  Step step;
  if (Result result = launch_step(*shape, bounds, step)) return result;
  steps.push_back(step);
  *node = steps.size();
  return SUCCESS;
}

// Only what our kernels use: four axes, and boxes of swizzled lines of 128 bytes.
Result cuTensorMapEncodeTiled(TensorMap *map, int type, unsigned rank, char *start,
                              const uint64_t *extents, const uint64_t *strides, const unsigned *box,
                              const unsigned *steps, int interleave, int swizzle, int, int fill) {
  ENTER_CONTEXT();
  const unsigned bytes = type == 1 ? 2 : type == 2 ? 4 : 0;
  if (CAPABILITY != 90 || rank != 4 || box[0] * bytes != LINE_BYTES || box[2] * box[3] != 1 ||
      steps[0] * steps[1] * steps[2] * steps[3] != 1 || interleave || swizzle != 3 || fill)
    return refuse(NOT_SUPPORTED, "this kind of tensor map is not simulated");
  if (uintptr_t(map) % 64 || uintptr_t(start) % 16 || box[1] < 1 || box[1] > 256)
    return refuse(INVALID_VALUE, "a tensor map is misaligned, or its box has %u lines", box[1]);
  *map = {start, bytes, box[1]};
  for (int n = 0; n < 4; n++) {
    map->extents[n] = extents[n], map->strides[n] = n ? strides[n - 1] : bytes;
    if (!extents[n] || extents[n] > 1ull << 32 || (n && (strides[n - 1] % 16 || strides[n - 1] >> 40)))
      return refuse(INVALID_VALUE, "axis %d of a tensor map has a bad extent or stride", n);
  }
  return SUCCESS;
}

}  // extern "C"
#pragma GCC visibility pop
