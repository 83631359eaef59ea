// A stand-in for the part of libcuda that our host code calls. Every call is done when it returns.
#include <dlfcn.h>
#include <elf.h>

#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "copies.h"
#include "warps.h"

using namespace sim;

namespace {

struct Module {
  void *library;
  const Image *image;
};

struct Function {
  const Module *module;
  const Kernel *kernel;
  std::string name;
  unsigned max_shared;
};

std::mutex lock;
bool initialized;
char context;
// A handle is a number that is never used twice, so a stale one is refused.
uintptr_t handles;
std::map<uintptr_t, Module> modules;
std::map<uintptr_t, Function> functions;
std::set<uintptr_t> events;

thread_local int contexts_pushed;
thread_local Result last_result;
thread_local char last_report[1024];
thread_local bool bounded;
thread_local std::vector<Bound> next_bounds;

[[gnu::format(printf, 2, 3)]] Result refuse(Result result, const char *format, ...) {
  int used = snprintf(last_report, sizeof last_report, "CUDA simulation: ");
  va_list values;
  va_start(values, format);
  vsnprintf(last_report + used, sizeof last_report - used, format, values);
  va_end(values);
  return last_result = result;
}

// The real driver insists on both, so host code that forgets one must fail here too.
#define ENTER()                            \
  std::lock_guard<std::mutex> guard(lock); \
  if (!initialized) return refuse(NOT_INITIALIZED, "%s was called before cuInit", __func__)
#define ENTER_CONTEXT() \
  ENTER();              \
  if (!contexts_pushed) return refuse(INVALID_CONTEXT, "%s needs a current context", __func__)
#define NEED_DEVICE(device) \
  if (device) return refuse(INVALID_DEVICE, "there is no device %d, only device 0", device)
#define NEED_HANDLE(table, handle) \
  if (!table.count(handle)) return refuse(INVALID_HANDLE, "%s got none of the " #table, __func__)
#define NEED_MEMORY(start, bytes)                                                              \
  if (bytes && !allocation_of(start, bytes))                                                   \
  return refuse(INVALID_VALUE, "overrun: %s of %zu bytes at %p is not inside one allocation", \
                __func__, size_t(bytes), static_cast<const void *>(start))

[[noreturn]] void trap(const char *what) { fault(LAUNCH_FAILED, "%s", what); }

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
  *count = 1;
  return SUCCESS;
}

Result cuDeviceGet(int *device, int ordinal) {
  ENTER();
  NEED_DEVICE(ordinal);
  *device = 0;
  return SUCCESS;
}

Result cuDeviceGetName(char *name, int length, int device) {
  ENTER();
  NEED_DEVICE(device);
  if (length < 1) return refuse(INVALID_VALUE, "a name does not fit in %d bytes", length);
  snprintf(name, length, "cuda-sim (a simulation of sm_90 on the CPU)");
  return SUCCESS;
}

Result cuDeviceGetAttribute(int *value, int attribute, int device) {
  ENTER();
  NEED_DEVICE(device);
  switch (attribute) {  // CUdevice_attribute, with the values of an H100
    case 1: *value = MAX_THREADS; break;
    case 8: *value = DEFAULT_SHARED; break;
    case 10: *value = 32; break;         // lanes of a warp
    case 16: *value = 132; break;        // multiprocessors
    case 38: *value = 50 << 20; break;   // bytes of L2 cache
    case 39: *value = 2048; break;       // threads of a multiprocessor
    case 75: *value = 9; break;          // compute capability, major
    case 76: *value = 0; break;          // and minor
    case 81: *value = 228 << 10; break;  // shared memory of a multiprocessor
    case 97: *value = MAX_SHARED; break;
    default: return refuse(INVALID_VALUE, "the device attribute %d is not simulated", attribute);
  }
  return SUCCESS;
}

Result cuDevicePrimaryCtxRetain(void **retained, int device) {
  ENTER();
  NEED_DEVICE(device);
  *retained = &context;
  return SUCCESS;
}

Result cuCtxPushCurrent_v2(void *pushed) {
  ENTER();
  if (pushed != &context) return refuse(INVALID_CONTEXT, "%p is not the device's context", pushed);
  contexts_pushed++;
  return SUCCESS;
}

Result cuCtxPopCurrent_v2(void **popped) {
  ENTER_CONTEXT();
  contexts_pushed--;
  if (popped) *popped = &context;
  return SUCCESS;
}

Result cuCtxSynchronize() {
  ENTER_CONTEXT();
  return SUCCESS;
}

Result cuMemAlloc_v2(char **start, size_t bytes) {
  ENTER_CONTEXT();
  if (!bytes) return refuse(INVALID_VALUE, "cuMemAlloc cannot allocate 0 bytes");
  *start = allocate(bytes);
  return *start ? SUCCESS : refuse(OUT_OF_MEMORY, "out of memory for %zu bytes", bytes);
}

Result cuMemFree_v2(char *start) {
  ENTER();
  if (!start || release(start)) return SUCCESS;
  return refuse(INVALID_VALUE, "no allocation starts at %p", static_cast<void *>(start));
}

Result cuMemcpyHtoDAsync_v2(char *to, const void *from, size_t bytes, void *) {
  ENTER_CONTEXT();
  NEED_MEMORY(to, bytes);
  if (bytes) memcpy(to, from, bytes);
  return SUCCESS;
}

Result cuMemcpyDtoHAsync_v2(void *to, const char *from, size_t bytes, void *) {
  ENTER_CONTEXT();
  NEED_MEMORY(from, bytes);
  if (bytes) memcpy(to, from, bytes);
  return SUCCESS;
}

Result cuMemcpyDtoDAsync_v2(char *to, const char *from, size_t bytes, void *) {
  ENTER_CONTEXT();
  NEED_MEMORY(to, bytes);
  NEED_MEMORY(from, bytes);
  if (bytes) memmove(to, from, bytes);
  return SUCCESS;
}

Result cuMemsetD8Async(char *to, unsigned char value, size_t bytes, void *) {
  ENTER_CONTEXT();
  NEED_MEMORY(to, bytes);
  if (bytes) memset(to, value, bytes);
  return SUCCESS;
}

Result cuStreamSynchronize(void *) {
  ENTER_CONTEXT();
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
  image->hooks = {&position,  shared_bytes + MAX_SHARED, check<READ>, check<WRITE>, check<UPDATE>,
                  misaligned, trap, barrier, exchange, load_matrices, multiply,
                  copy_async, commit_copies, await_copies};
  module.image = image;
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
  bounded = true;
  next_bounds.clear();
  for (int i = 0; i < count; i++)
    if (bytes[i]) next_bounds.push_back({static_cast<char *>(starts[i]), bytes[i], i});
}

Result cuLaunchKernel(uintptr_t handle, unsigned blocks, unsigned grid_y, unsigned grid_z,
                      unsigned block_size, unsigned block_y, unsigned block_z, unsigned shared_size,
                      void *, void **parameters, void **extra) {
  bool narrowed = bounded;
  bounded = false;
  ENTER_CONTEXT();
  NEED_HANDLE(functions, handle);
  const Function &function = functions[handle];
  const char *name = function.name.c_str();
  unsigned max_threads = std::min(function.kernel->max_threads, MAX_THREADS);
  if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1)
    return refuse(INVALID_VALUE, "kernel %s: the grid and the block must have one dimension", name);
  if (blocks < 1 || blocks > INT32_MAX)
    return refuse(INVALID_VALUE, "kernel %s: a grid has 1 to %d blocks, not %u", name, INT32_MAX,
                  blocks);
  if (block_size < 1 || block_size > max_threads)
    return refuse(INVALID_VALUE, "kernel %s: its block has 1 to %u threads, not %u", name,
                  max_threads, block_size);
  if (shared_size > function.max_shared)
    return refuse(INVALID_VALUE,
                  "kernel %s: %u bytes of shared memory are over its limit of %u, which "
                  "cuFuncSetAttribute raises up to %u",
                  name, shared_size, function.max_shared, MAX_SHARED);
  if (extra || !parameters || !parameters[0])
    return refuse(INVALID_VALUE, "kernel %s: kernelParams[0] must point to its arguments", name);

  if (narrowed) {
    for (const Bound &bound : next_bounds) NEED_MEMORY(bound.start, bound.bytes);
    open_only(next_bounds);
  } else {
    open_everything();
  }
  open_shared(shared_size);
  std::vector<char *> arguments((function.kernel->argument_bytes + 7) / 8);
  memcpy(arguments.data(), parameters[0], function.kernel->argument_bytes);
  std::optional<Separation> separation;
  if (narrowed) separation.emplace(arguments);
  launch.name = name, launch.kernel = function.kernel, launch.image = function.module->image;
  launch.arguments = arguments.data();
  position = {0, 0, block_size, blocks};
  run_grid();
  return launch.result ? refuse(launch.result, "%s", launch.report) : SUCCESS;
}

}  // extern "C"
#pragma GCC visibility pop
