/* The two functions through which Python runs a program: run(context, *arrays).
 *
 * One takes NumPy's arrays by the buffer protocol, in half the time of DLPack. The other, of tvm-ffi,
 * takes any library's. Each is called with the interpreter's lock, and lets go of that itself.
 */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdbool.h>
#include <sys/types.h>
#include <time.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

#include "runtime.h"

/* Of Python's stable ABI, so that its headers need not be installed. */
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *state);
int PyErr_CheckSignals(void);
typedef struct {
  void *buf, *obj;
  ssize_t len, itemsize;
  int readonly, ndim;
  void *format, *shape, *strides, *suboffsets, *internal;
} Py_buffer;
typedef struct {
  const char *name;
  void *(*function)(void *self, void *const *args, ssize_t count);
  int flags;
  const char *doc;
} PyMethodDef;
enum { PyBUF_SIMPLE = 0, METH_FASTCALL = 0x80 };
int PyObject_CheckBuffer(void *object);
int PyObject_GetBuffer(void *object, Py_buffer *view, int flags);
void PyBuffer_Release(Py_buffer *view);
void PyErr_Clear(void);
void *PyLong_AsVoidPtr(void *number);
void *PyLong_FromLong(long value);
void *PyCFunction_NewEx(PyMethodDef *method, void *self, void *module);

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
static int run_unlocked(tvmops_context *context, void **io) {
  context->launch = tvmops_launch;
  context->interrupted = interrupted;
  run own = {PyEval_SaveThread(), next_look()};
  current = &own;
  int status = context->entry(context, io);
  lock_interpreter(own.state);
  return status;
}

/* It gives NOT_CONTIGUOUS for anything that is not one run of bytes with the buffer protocol. */
static void *run_buffers(void *self, void *const *args, ssize_t count) {
  (void)self;
  void *io[count];
  for (ssize_t n = 1; n < count; n++) {
    Py_buffer view;
    if (!PyObject_CheckBuffer(args[n]) || PyObject_GetBuffer(args[n], &view, PyBUF_SIMPLE)) {
      PyErr_Clear();
      return PyLong_FromLong(NOT_CONTIGUOUS);
    }
    io[n - 1] = view.buf;
    PyBuffer_Release(&view); /* an array keeps its memory for as long as the caller holds it */
  }
  int status = run_unlocked(PyLong_AsVoidPtr(args[0]), io);
  return status == TVMOPS_INTERRUPTED ? 0 : PyLong_FromLong(status);
}

TVM_FFI_DLL_EXPORT void *tvmops_buffer_function(void) {
  static PyMethodDef method = {"run", run_buffers, METH_FASTCALL, 0};
  return PyCFunction_NewEx(&method, 0, 0);
}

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
  result->v_int64 = run_unlocked(context, io);
  if (result->v_int64 != TVMOPS_INTERRUPTED) return 0;
  /* This makes tvm-ffi pass on what the handler raised. */
  TVMFFIErrorSetRaisedFromCStr("EnvErrorAlreadySet", "");
  return -1;
}
