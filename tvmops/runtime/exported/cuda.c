/* The first visible GPU as the device of an exported library, in its primary context.
 *
 * The driver is opened by the first `create`, so a program links and starts without one. */
#include <dlfcn.h>

#include "../cuda/host.h"
#include "exported.h"

enum { MULTIPROCESSORS = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, SHARED_BYTES = 97 };

static tvmops_driver driver;
static struct {
  int (*init)(unsigned flags);
  int (*get_device)(int *device, int number);
  int (*get_attribute)(int *value, int attribute, int device);
  int (*retain)(void **context, int device);
  int (*push)(void *context);
  int (*pop)(void **context);
  int (*synchronize)(void);
  int (*allocate)(void **block, size_t bytes);
  int (*free)(void *block);
  int (*unload_module)(void *module);
  int (*is_capturing)(void *stream, int *status);
  int (*describe)(int error, const char **text);
} cuda;
static void *primary;
static int capability, multiprocessors, shared_bytes;

static const struct {
  void *slot;
  const char *name;
} functions[] = {
    {&driver.load_module, "cuModuleLoadData"},
    {&driver.find_function, "cuModuleGetFunction"},
    {&driver.set_attribute, "cuFuncSetAttribute"},
    {&driver.launch, "cuLaunchKernel"},
    {&driver.upload, "cuMemcpyHtoDAsync_v2"},
    {&driver.download, "cuMemcpyDtoHAsync_v2"},
    {&driver.copy, "cuMemcpyDtoDAsync_v2"},
    {&driver.fill, "cuMemsetD8Async"},
    {&driver.wait, "cuStreamSynchronize"},
    {&driver.encode_map, "cuTensorMapEncodeTiled"},
    {&driver.new_graph, "cuGraphCreate"},
    {&driver.add_launch, "cuGraphAddKernelNode"},
    {&driver.instantiate, "cuGraphInstantiateWithFlags"},
    {&driver.replay, "cuGraphLaunch"},
    {&driver.destroy_graph, "cuGraphDestroy"},
    {&driver.destroy_replay, "cuGraphExecDestroy"},
    {&cuda.is_capturing, "cuStreamIsCapturing"},
    {&cuda.init, "cuInit"},
    {&cuda.get_device, "cuDeviceGet"},
    {&cuda.get_attribute, "cuDeviceGetAttribute"},
    {&cuda.retain, "cuDevicePrimaryCtxRetain"},
    {&cuda.push, "cuCtxPushCurrent_v2"},
    {&cuda.pop, "cuCtxPopCurrent_v2"},
    {&cuda.synchronize, "cuCtxSynchronize"},
    {&cuda.allocate, "cuMemAlloc_v2"},
    {&cuda.free, "cuMemFree_v2"},
    {&cuda.unload_module, "cuModuleUnload"},
    {&cuda.describe, "cuGetErrorString"},
};

const bool tvmops_on_gpu = true;

static int status_of(int error, const char *doing) {
  const char *text = NULL;
  if (!error) return TVMOPS_OK;
  cuda.describe(error, &text);
  return tvmops_fail(error == TVMOPS_CUDA_NO_MEMORY ? TVMOPS_NO_MEMORY : TVMOPS_UNAVAILABLE,
                     "CUDA error %d while %s: %s", error, doing, text ? text : "unknown");
}

int tvmops_start(void) {
  if (primary) return TVMOPS_OK;
  char path[TVMOPS_PATH_BYTES] = "libcuda.so.1";
  if (tvmops_library.simulator && tvmops_beside(tvmops_library.simulator, path))
    return tvmops_last_status();
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library)
    return tvmops_fail(TVMOPS_UNAVAILABLE, "there is no CUDA driver on this machine (%s)", dlerror());
  for (size_t n = 0; n < sizeof functions / sizeof *functions; n++)
    if (!(*(void **)functions[n].slot = dlsym(library, functions[n].name)))
      return tvmops_fail(TVMOPS_UNAVAILABLE, "%s lacks %s; update it", path, functions[n].name);
  *(void **)&driver.bound = dlsym(library, "tvmops_sim_bound");
  int device = 0, major = 0, minor = 0, error = cuda.init(0);
  if (!error) error = cuda.get_device(&device, 0);
  if (!error) error = cuda.get_attribute(&major, CAPABILITY_MAJOR, device);
  if (!error) error = cuda.get_attribute(&minor, CAPABILITY_MINOR, device);
  if (!error) error = cuda.get_attribute(&multiprocessors, MULTIPROCESSORS, device);
  if (!error) error = cuda.get_attribute(&shared_bytes, SHARED_BYTES, device);
  if (!error) error = cuda.retain(&primary, device);
  capability = major * 10 + minor;
  return status_of(error, "opening the GPU");
}

int tvmops_enter(void) { return status_of(cuda.push(primary), "entering the GPU's context"); }

void tvmops_leave(void) { cuda.pop(&(void *){NULL}); }

/* A cubin runs on later minor versions of its architecture, and PTX on all that are later. */
int tvmops_fitness(const tvmops_variant *variant) {
  const bool native = variant->capability / 10 == capability / 10;
  const bool runs = variant->capability == capability || (variant->capability < capability && variant->portable);
  if (runs && variant->shared_bytes <= shared_bytes) return native ? 2 : 1;
  tvmops_fail(TVMOPS_UNAVAILABLE, "the code is for %s, but the GPU is sm_%d%s; export for it too",
              variant->target, capability, runs ? ", which has too little shared memory for it" : "");
  return 0;
}

/* All are loaded now, so that runs change nothing that contexts share. */
int tvmops_load_code(const tvmops_variant *variant) {
  bool from_ptx = tvmops_fitness(variant) == 1;
  tvmops_device_context context = {.driver = &driver};
  for (const tvmops_gpu_kernel *item = variant->kernels; item->kernel; item++) {
    tvmops_device_kernel *kernel = item->kernel;
    tvmops_load_kernel(&context, kernel, from_ptx && item->ptx ? item->ptx : kernel->module->image);
  }
  return status_of((int)context.error, from_ptx ? "compiling PTX, as no cubin is for this GPU" : "loading cubins");
}

void tvmops_unload_code(const tvmops_variant *variant) {
  cuda.synchronize();
  for (const tvmops_gpu_kernel *item = variant->kernels; item->kernel; item++) {
    tvmops_device_kernel *kernel = item->kernel;
    if (*kernel->module->loaded) cuda.unload_module(*kernel->module->loaded);
    *kernel->function = *kernel->module->loaded = NULL;
  }
}

int tvmops_default_threads(void) { return 1; }

int tvmops_open_workspace(tvmops_workspace *space) {
  space->queue = calloc(1, sizeof(tvmops_queue));
  return space->queue ? TVMOPS_OK : tvmops_fail(TVMOPS_NO_MEMORY, "out of memory");
}

void tvmops_close_workspace(tvmops_workspace *space) { tvmops_close_queue(&driver, space->queue); }

void tvmops_start_threads(const tvmops_workspace *space) { (void)space; }

void tvmops_stop(void) {}

int tvmops_wait(void) { return status_of(driver.wait(NULL), "preparing the weights"); }

int tvmops_allocate(int64_t bytes, void **block) {
  return status_of(cuda.allocate(block, bytes ? bytes : 1), "allocating memory");
}

void tvmops_free(void *block) {
  if (!block) return;
  cuda.synchronize(); /* queued runs may still use it */
  cuda.free(block);
}

int tvmops_place(const char *weights, int64_t bytes, void **block) {
  int status = tvmops_allocate(bytes, block);
  if (status || !bytes) return status;
  return status_of(driver.upload(*block, weights, bytes, NULL), "copying the weights");
}

int tvmops_copy(void *to, const void *from, int64_t bytes, void *stream) {
  return status_of(driver.copy(to, from, bytes, stream), "copying an argument");
}

int tvmops_execute(const tvmops_function *function, const tvmops_workspace *space,
                   void *const *constants, void *const *io, int *check, int64_t *index) {
  int captured = 0, error = space->stream ? cuda.is_capturing(space->stream, &captured) : 0;
  tvmops_device_context context = {
      .driver = &driver,
      .stream = space->stream,
      .constants = constants,
      .arena = space->arena,
      .salt = space->salt,
      .run = space->run,
      .sizes = space->sizes,
      .error = error,
      .multiprocessors = multiprocessors,
      .captured = captured,
      .queue = space->queue,
  };
  *check = ((int32_t (*)(tvmops_device_context *, void *const *))function->code)(&context, io);
  *index = context.fault;
  return status_of((int)context.error, "running");
}
