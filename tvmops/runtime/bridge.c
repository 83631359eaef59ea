/* The tvm-ffi function through which Python runs a program: run(context, *arrays).
 *
 * It is called with the interpreter's lock, and lets go of that itself.
 */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdbool.h>
#include <time.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

#include "runtime.h"

/* Of Python's stable ABI, so that its headers need not be installed. */
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *state);
int PyErr_CheckSignals(void);

enum { NOT_CONTIGUOUS = -1, MILLISECONDS_BETWEEN_SIGNALS = 100 };

typedef struct {
  void *state; /* Python's, of this thread */
  int64_t due; /* when to look for signals next */
} run;

static _Thread_local run *current;

static int64_t next_look(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return (int64_t)time.tv_sec * 1000 + time.tv_nsec / 1000000 + MILLISECONDS_BETWEEN_SIGNALS;
}

static void sleep_forever(void *unused) {
  (void)unused;
  for (;;) pause();
}

/* An exiting Python ends a daemon thread that asks for the lock, by unwinding its stack. That would
 * abort the process in tvm-ffi's frames, so the thread stays here until the process is gone. */
static void lock_interpreter(void *state) {
  pthread_cleanup_push(sleep_forever, 0);
  PyEval_RestoreThread(state);
  pthread_cleanup_pop(0);
}

/* Runs Python's signal handlers, and tells whether one raised. Not each time: it takes the lock. */
static int interrupted(void) {
  run *own = current;
  if (next_look() - MILLISECONDS_BETWEEN_SIGNALS < own->due) return 0;
  lock_interpreter(own->state);
  int raised = PyErr_CheckSignals();
  own->state = PyEval_SaveThread();
  own->due = next_look();
  current = own; /* a handler may have run a program too */
  return raised;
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
  run own = {PyEval_SaveThread(), next_look()};
  current = &own;
  result->v_int64 = context->entry(context, io);
  lock_interpreter(own.state);
  if (result->v_int64 != TVMOPS_INTERRUPTED) return 0;
  /* This makes tvm-ffi pass on what the handler raised. */
  TVMFFIErrorSetRaisedFromCStr("EnvErrorAlreadySet", "");
  return -1;
}
