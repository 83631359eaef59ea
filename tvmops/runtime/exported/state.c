/* The state that a context keeps from one run of its library's only entry to the next.
 *
 * The entry takes the state's buffers as its last inputs, and their new values as its last results.
 * A buffer that grows has spare room along that axis. As runtime/stateful.py does in Python, this
 * finds the buffers, and tells the entry the length and the room.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "../runtime.h"
#include "session.h"

enum { LEAST_CAPACITY = 256 };

/* A run reads `now` and writes `next`, which then change places. They may be the same memory. */
struct tvmops_buffer {
  char *now, *next;
  int64_t bytes, *shape; /* with 0 for the axis that grows */
};

static const tvmops_argument *state_argument(int n) {
  const tvmops_signature *signature = tvmops_library.signatures;
  return &signature->arguments[signature->inputs + signature->outputs + n];
}

static int state_count(void) {
  const tvmops_signature *signature = tvmops_library.signatures;
  return signature->count - signature->inputs - signature->outputs;
}

static void free_buffers(tvmops_buffer *buffers) {
  for (int n = 0; buffers && n < state_count(); n++) {
    if (buffers[n].next && buffers[n].next != buffers[n].now) munmap(buffers[n].next, buffers[n].bytes);
    if (buffers[n].now) munmap(buffers[n].now, buffers[n].bytes);
    free(buffers[n].shape);
  }
  free(buffers);
}

void tvmops_clear_state(tvmops_state *state) {
  free_buffers(state->buffers);
  *state = (tvmops_state){.reserved = state->reserved};
}

/* Its pages take no memory until they are written. */
static char *zeros(int64_t bytes) {
  void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return start == MAP_FAILED ? NULL : start;
}

static bool make_buffer(tvmops_buffer *made, const tvmops_state *old, int n,
                        const tvmops_range *terms, int64_t capacity) {
  const tvmops_argument *argument = state_argument(n);
  int axis = tvmops_library.kept->axes[n];
  int64_t runs = 1, step = argument->item_bytes;
  if (!(made->shape = calloc(argument->rank + 1, sizeof *made->shape))) return false;
  for (int k = 0; k < argument->rank; k++)
    if (k != axis) *(k < axis ? &runs : &step) *= made->shape[k] = terms[argument->shape[k]].low;
  if (__builtin_mul_overflow(runs * step, axis < 0 ? 1 : capacity, &made->bytes)) return false;
  made->bytes = tvmops_max(made->bytes, 1);
  made->now = zeros(made->bytes);
  made->next = argument->in_place ? made->now : zeros(made->bytes);
  if (!made->now || !made->next) return false;
  for (int64_t run = 0; old->buffers && run < runs; run++)
    memcpy(made->now + run * capacity * step, old->buffers[n].now + run * old->capacity * step,
           axis < 0 ? step : old->length * step);
  return true;
}

static int check_shapes(const tvmops_state *state, const tvmops_range *terms) {
  for (int n = 0; state->buffers && n < state_count(); n++) {
    const tvmops_argument *argument = state_argument(n);
    for (int k = 0; k < argument->rank; k++) {
      int64_t held = state->buffers[n].shape[k], wanted = terms[argument->shape[k]].low;
      if (k != tvmops_library.kept->axes[n] && held != wanted)
        return tvmops_fail(TVMOPS_BAD_SIZE, "%s: axis %d of the state %s has size %" PRId64
                           ", but these sizes need %" PRId64 "; reset the context first",
                           tvmops_library.signatures->name, k, argument->name, held, wanted);
    }
  }
  return TVMOPS_OK;
}

static int provide(tvmops_state *state, const tvmops_range *terms, int64_t needed) {
  int status = check_shapes(state, terms);
  if (status || (state->buffers && needed <= state->capacity)) return status;
  int64_t capacity = tvmops_max(tvmops_max(LEAST_CAPACITY, 2 * needed), state->reserved);
  tvmops_buffer *buffers = calloc(state_count(), sizeof *buffers);
  bool made = buffers;
  for (int n = 0; made && n < state_count(); n++) made = make_buffer(&buffers[n], state, n, terms, capacity);
  free_buffers(made ? state->buffers : buffers);
  if (!made && state->reserved) return state->reserved = 0, provide(state, terms, needed);
  if (!made) return tvmops_fail(TVMOPS_NO_MEMORY, "out of memory for the state");
  state->buffers = buffers;
  state->capacity = capacity;
  return TVMOPS_OK;
}

static int step(tvmops_session *session, int64_t *sizes, void *const *given) {
  const tvmops_signature *signature = tvmops_library.signatures;
  const tvmops_kept *kept = tvmops_library.kept;
  tvmops_state *state = &session->state;
  tvmops_range terms[signature->term_count];
  void *arrays[signature->count];
  bool grows = kept->length_field >= 0;
  if (grows && sizes) sizes[kept->length_field] = state->length, sizes[kept->spare_field] = 0;
  int status = tvmops_measure(signature, sizes, terms), count = state_count();
  if (!status) status = provide(state, terms, terms[kept->needed].low);
  if (status) return status;
  if (grows) sizes[kept->spare_field] = state->capacity - terms[kept->needed].low;

  int inputs = signature->inputs - count - grows;
  memcpy(arrays, given, inputs * sizeof *arrays);
  arrays[inputs] = NULL; /* the empty input whose shape tells those two sizes */
  memcpy(arrays + signature->inputs, given + inputs, signature->outputs * sizeof *arrays);
  for (int n = 0; n < count; n++) {
    arrays[signature->inputs - count + n] = state->buffers[n].now;
    arrays[signature->count - count + n] = state->buffers[n].next;
  }
  if ((status = tvmops_call_claimed(session, 0, sizes, arrays, NULL))) return status;
  for (int n = 0; n < count; n++) {
    state->buffers[n].next = state->buffers[n].now;
    state->buffers[n].now = arrays[signature->count - count + n];
  }
  state->length = terms[kept->following].low;
  return TVMOPS_OK;
}

int tvmops_step(tvmops_session *session, int64_t *sizes, void *const *arrays) {
  int status = tvmops_claim(session);
  if (status) return status;
  bool is_first = !session->state.buffers;
  if ((status = step(session, sizes, arrays)) && is_first) tvmops_clear_state(&session->state);
  return tvmops_release(session, status);
}

static int shorten(tvmops_state *state, int64_t length) {
  if (length < 0 || length > state->length)
    return tvmops_fail(TVMOPS_BAD_SIZE, "the state holds %" PRId64 " positions, so it cannot keep %" PRId64,
                       state->length, length);
  bool goes_back = (length && length < state->length) || tvmops_library.kept->length_field < 0;
  for (int n = 0; goes_back && n < state_count(); n++)
    if (tvmops_library.kept->axes[n] < 0)
      return tvmops_fail(TVMOPS_BAD_ARGUMENT, "the state %s has no positions to go back to; reset it",
                         state_argument(n)->name);
  if (!length) tvmops_clear_state(state);
  state->length = length;
  return TVMOPS_OK;
}

int tvmops_truncate(tvmops_session *session, int64_t length) {
  int status = tvmops_claim(session);
  return status ? status : tvmops_release(session, shorten(&session->state, length));
}

int tvmops_reset(tvmops_session *session) {
  int status = tvmops_claim(session);
  if (!status) tvmops_clear_state(&session->state);
  return status ? status : tvmops_release(session, TVMOPS_OK);
}

int64_t tvmops_length(const tvmops_session *session) {
  if (!session) tvmops_fail(TVMOPS_BAD_ARGUMENT, "the context is null");
  return session ? session->state.length : -1;
}
