/* The tvm-ffi function through which Python runs a program: run(context, *arrays). */
#define _POSIX_C_SOURCE 200809L
#include <stdbool.h>
#include <time.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "runtime.h"

enum { NOT_CONTIGUOUS = -1, MILLISECONDS_BETWEEN_SIGNALS = 100 };

/* Runs Python's signal handlers, and tells whether one raised. Not each time: it takes the GIL. */
static int interrupted(void) {
  static _Thread_local int64_t due;
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  int64_t now = (int64_t)time.tv_sec * 1000 + time.tv_nsec / 1000000;
  if (now < due) return 0;
  due = now + MILLISECONDS_BETWEEN_SIGNALS;
  return TVMFFIEnvCheckSignals();
}

static bool contiguous(const DLTensor *tensor) {
  int64_t expected = 1;
  for (int n = tensor->ndim - 1; tensor->strides && n >= 0; n--) {
    if (tensor->shape[n] != 1 && tensor->strides[n] != expected) return false;
    expected *= tensor->shape[n];
  }
  return true;
}

/* The caller has checked shapes and dtypes, and passes only arrays in host memory. */
TVM_FFI_DLL_EXPORT int __tvm_ffi_run(void *self, const TVMFFIAny *args, int32_t count,
                                     TVMFFIAny *result) {
  (void)self;
  tvmops_context *context = (tvmops_context *)(intptr_t)args[0].v_int64;
  void *io[count];
  result->type_index = kTVMFFIInt;
  result->v_int64 = NOT_CONTIGUOUS;
  for (int n = 1; n < count; n++) {
    const DLTensor *tensor = args[n].type_index == kTVMFFIDLTensorPtr
                                 ? args[n].v_ptr
                                 : (void *)((char *)args[n].v_obj + sizeof(TVMFFIObject));
    if (!contiguous(tensor)) return 0;
    io[n - 1] = (char *)tensor->data + tensor->byte_offset;
  }
  context->launch = tvmops_launch;
  context->interrupted = interrupted;
  result->v_int64 = context->entry(context, io);
  if (result->v_int64 != TVMOPS_INTERRUPTED) return 0;
  /* This makes tvm-ffi pass on what the handler raised. */
  TVMFFIErrorSetRaisedFromCStr("EnvErrorAlreadySet", "");
  return -1;
}
