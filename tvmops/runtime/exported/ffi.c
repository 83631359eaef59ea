/* Serves the entries to callers that use the tvm-ffi convention, on one context that they share. */
#include <pthread.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "exported.h"

/* Only a process that calls this way has tvm-ffi, and the library must load in the others too. */
#pragma weak TVMFFIErrorSetRaisedFromCStr
#pragma weak TVMFFIEnvGetStream

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static tvmops_session *session;
static void *last_stream;

static const DLTensor *tensor_of(const TVMFFIAny *value) {
  if (value->type_index == kTVMFFIDLTensorPtr) return value->v_ptr;
  if (value->type_index != kTVMFFITensor) return NULL;
  return (const DLTensor *)((char *)value->v_obj + sizeof(TVMFFIObject));
}

static bool fits(const DLTensor *tensor, const tvmops_argument *wanted, const tvmops_range *terms) {
  if (!tensor || tensor->device.device_type != (tvmops_on_gpu ? kDLCUDA : kDLCPU) ||
      tensor->device.device_id || tensor->ndim != wanted->rank || tensor->dtype.lanes != 1 ||
      tensor->dtype.code != wanted->dlpack_code || tensor->dtype.bits != 8 * wanted->item_bytes)
    return false;
  bool empty = !terms[wanted->bytes].low;
  int64_t stride = 1;
  for (int n = tensor->ndim - 1; n >= 0; stride *= empty ? 1 : tensor->shape[n], n--) {
    if (tensor->shape[n] != terms[wanted->shape[n]].low) return false;
    if (tensor->strides && tensor->shape[n] > 1 && tensor->strides[n] != stride && !empty)
      return false;
  }
  return true;
}

static int misfit(const tvmops_signature *signature, int n) {
  return tvmops_fail(TVMOPS_BAD_ARGUMENT, "%s: %s must have that dtype and shape, and be "
                     "contiguous on the %s", signature->name, signature->arguments[n].name,
                     tvmops_on_gpu ? "first GPU" : "CPU");
}

static int read_sizes(const tvmops_signature *signature, const TVMFFIAny *values, int64_t *sizes,
                      tvmops_range *terms) {
  for (int n = 0; n < signature->dim_count; n++) {
    const tvmops_dim *dim = &signature->dims[n];
    terms[n].low = terms[n].high = dim->min;
    if (dim->role == TVMOPS_DECIDED)
      return tvmops_fail(TVMOPS_BAD_ARGUMENT, "%s: the data decides '%s', which tvm-ffi's outputs "
                         "cannot follow; use the C interface or tvmops.load", signature->name, dim->name);
  }
  for (int n = 0; n < signature->dim_count && signature->dims[n].role == TVMOPS_GIVEN; n++) {
    const tvmops_reading *reading = &signature->readings[n];
    const DLTensor *tensor = tensor_of(&values[reading->input]);
    if (!tensor || tensor->ndim <= reading->axis) return misfit(signature, reading->input);
    if (tvmops_evaluate(signature, terms)) return tvmops_last_status();
    int64_t value = (tensor->shape[reading->axis] - terms[reading->rest].low) / reading->slope;
    sizes[signature->dims[reading->dim].field] = value;
    terms[reading->dim].low = terms[reading->dim].high = value;
  }
  return tvmops_measure(signature, sizes, terms);
}

static int call(int entry, const TVMFFIAny *values, int32_t count) {
  const tvmops_signature *signature = &tvmops_library.signatures[entry];
  if (count != signature->inputs + signature->outputs)
    return tvmops_fail(TVMOPS_BAD_ARGUMENT, "%s takes %d inputs and %d outputs, but got %d tensors",
                       signature->name, signature->inputs, signature->outputs, count);
  void *arrays[signature->count + 1];
  int64_t sizes[tvmops_library.field_count + 1];
  tvmops_range terms[signature->term_count];
  if (read_sizes(signature, values, sizes, terms)) return tvmops_last_status();
  for (int n = 0; n < count; n++) {
    const DLTensor *tensor = tensor_of(&values[n]);
    if (!fits(tensor, &signature->arguments[n], terms)) return misfit(signature, n);
    arrays[n] = (char *)tensor->data + tensor->byte_offset;
  }
  for (int n = count; n < signature->count; n++) arrays[n] = arrays[signature->arguments[n].state_of];
  void *stream = tvmops_on_gpu && TVMFFIEnvGetStream ? TVMFFIEnvGetStream(kDLCUDA, 0) : NULL;
  pthread_mutex_lock(&lock);
  /* Two streams must not use one arena at once. Destroying a context waits for its work. */
  tvmops_session *old = session;
  if (!session || stream != last_stream) {
    session = tvmops_create(0, NULL, NULL);
    tvmops_destroy(old);
  }
  last_stream = stream;
  int status = session ? tvmops_call(session, entry, sizes, arrays, stream) : tvmops_last_status();
  pthread_mutex_unlock(&lock);
  return status;
}

int tvmops_ffi_call(int entry, const void *arguments, int32_t count) {
  int status = call(entry, arguments, count);
  bool bad_value = status == TVMOPS_BAD_ARGUMENT || status == TVMOPS_BAD_SIZE;
  const char *kind = bad_value ? "ValueError" : status == TVMOPS_BAD_INDEX ? "IndexError" : "RuntimeError";
  if (status && TVMFFIErrorSetRaisedFromCStr) TVMFFIErrorSetRaisedFromCStr(kind, tvmops_last_error());
  return status ? -1 : 0;
}

/* No worker may outlive the library's code. */
__attribute__((destructor)) static void unload(void) {
  if (pthread_mutex_trylock(&lock)) return;
  tvmops_destroy(session);
  session = NULL;
  pthread_mutex_unlock(&lock);
}
