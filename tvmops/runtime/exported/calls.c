/* Runs an entry on a context: checks its arguments, finds it memory, and reports decided sizes.
 *
 * An array's room is its byte count at the caller's sizes, with capacities for those that the data
 * decides. Kernels write straight into it only if no outcome of the run could need more.
 */
#include <inttypes.h>

#include "../runtime.h"
#include "session.h"

enum { LINE_BYTES = 64, GPU_VECTOR_BYTES = 16 };

static int64_t in_lines(int64_t bytes) { return (bytes + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES; }

/* With `spare`, sizes that creep upwards seldom allocate. Pages that no run touches cost nothing. */
static int grow(tvmops_memory *memory, int64_t bytes, bool spare) {
  if (memory->start && bytes <= memory->bytes) return TVMOPS_OK;
  if (tvmops_on_gpu) { /* it may not hold both blocks */
    tvmops_free(memory->start);
    *memory = (tvmops_memory){NULL, 0};
  }
  tvmops_memory larger = {NULL, tvmops_max(bytes, spare ? memory->bytes + memory->bytes / 4 : 0)};
  if (tvmops_allocate(larger.bytes, &larger.start)) return tvmops_last_status();
  tvmops_free(memory->start);
  *memory = larger;
  return TVMOPS_OK;
}

int tvmops_provide(tvmops_session *session, int64_t arena_bytes, int64_t scratch_bytes, bool spare) {
  tvmops_workspace *space = &session->space;
  space->arena_bytes = in_lines(tvmops_max(arena_bytes, 0));
  space->scratch_bytes = in_lines(tvmops_max(scratch_bytes, 0));
  int status = grow(&session->working, space->arena_bytes + space->scratch_bytes * space->threads, spare);
  space->arena = session->working.start;
  return status;
}

static int provide_for(tvmops_session *session, int entry, const tvmops_range *terms, bool spare) {
  const tvmops_program *program = &session->variant->programs[entry];
  return tvmops_provide(session, terms[program->arena].high, terms[program->scratch].high, spare);
}

int tvmops_reserve_entry(tvmops_session *session, int entry, const int64_t *sizes, bool staging) {
  const tvmops_signature *signature = &tvmops_library.signatures[entry];
  int64_t *capacities = session->entries[entry].capacities, staged = 0;
  tvmops_range terms[signature->term_count];
  for (int n = 0; n < signature->dim_count; n++) {
    const tvmops_dim *dim = &signature->dims[n];
    int64_t most = tvmops_max(sizes[dim->field], tvmops_max(dim->min, capacities[n]));
    terms[n] = (tvmops_range){dim->min, tvmops_min(most, dim->max)};
  }
  int status = tvmops_evaluate(signature, terms);
  if (!status) status = provide_for(session, entry, terms, false);
  if (status) return status;
  for (int n = 0; n < signature->dim_count; n++)
    if (signature->dims[n].role == TVMOPS_INTERNAL) capacities[n] = terms[n].high;
  if (tvmops_library.kept) session->state.reserved = terms[tvmops_library.kept->needed].high;
  for (int n = tvmops_on_gpu ? 0 : signature->inputs; n < signature->count; n++)
    if (!signature->arguments[n].in_place) staged += in_lines(terms[signature->arguments[n].bytes].high);
  return staging ? grow(&session->staging, staged, false) : TVMOPS_OK;
}

/* The first of the arguments `from` up to `to` that shares memory with argument `n`, or -1. */
static int overlapping(const int64_t *rooms, void *const *arrays, int n, int from, int to) {
  uintptr_t start = (uintptr_t)arrays[n], end = start + rooms[n];
  for (int other = from; other < to && start < end; other++) {
    uintptr_t low = (uintptr_t)arrays[other], high = low + rooms[other];
    if (low < high && low < end && start < high) return other;
  }
  return -1;
}

static int check_arguments(const tvmops_signature *signature, const int64_t *rooms,
                           void *const *arrays) {
  const tvmops_argument *all = signature->arguments;
  for (int n = 0; n < signature->count; n++) {
    if (!rooms[n]) continue;
    if (!arrays[n])
      return tvmops_fail(TVMOPS_BAD_ARGUMENT, "%s: %s is null", signature->name, all[n].name);
    if ((uintptr_t)arrays[n] % all[n].item_bytes)
      return tvmops_fail(TVMOPS_BAD_ARGUMENT, "%s: %s must start on a multiple of %d bytes",
                         signature->name, all[n].name, all[n].item_bytes);
    int other = overlapping(rooms, arrays, n, signature->inputs, n);
    if (other >= 0)
      return tvmops_fail(TVMOPS_BAD_ARGUMENT, "%s: %s and %s overlap, and both are written",
                         signature->name, all[other].name, all[n].name);
  }
  return TVMOPS_OK;
}

typedef struct {
  tvmops_session *session;
  int entry;
  const tvmops_signature *signature;
  void *const *arrays;
  const int64_t *rooms;
  tvmops_range *terms;
  int64_t *values; /* of the Dims, as the generated function takes and leaves them */
} call;

static bool is_in_place(const call *c, int n) {
  const tvmops_argument *argument = &c->signature->arguments[n];
  int own = argument->state_of;
  return argument->in_place && c->arrays[n] == c->arrays[own] && overlapping(c->rooms, c->arrays, n, 0, own) < 0 &&
         overlapping(c->rooms, c->arrays, n, own + 1, c->signature->inputs) < 0;
}

/* An output that overlaps an input is staged, as a kernel may write what a later one reads. */
static int place_arguments(const call *c) {
  const tvmops_signature *signature = c->signature;
  tvmops_session *session = c->session;
  int64_t offsets[signature->count], used = 0;
  for (int n = 0; n < signature->count; n++) {
    int64_t bytes = c->terms[signature->arguments[n].bytes].high;
    bool askew = tvmops_on_gpu && bytes && (uintptr_t)c->arrays[n] % GPU_VECTOR_BYTES;
    bool shared = n >= signature->inputs && !is_in_place(c, n) &&
                  overlapping(c->rooms, c->arrays, n, 0, signature->inputs) >= 0;
    offsets[n] = askew || shared || bytes > c->rooms[n] ? used : -1;
    if (offsets[n] >= 0) used += in_lines(bytes);
  }
  int status = used ? grow(&session->staging, used, true) : TVMOPS_OK;
  for (int n = 0; !status && n < signature->count; n++) {
    session->io[n] = offsets[n] < 0 ? c->arrays[n] : (char *)session->staging.start + offsets[n];
    if (!session->io[n]) session->io[n] = session->space.arena; /* it is empty */
    if (offsets[n] >= 0 && n < signature->inputs)
      status = tvmops_copy(session->io[n], c->arrays[n], c->rooms[n], session->space.stream);
  }
  return status;
}

/* The ranges in `terms` end at the capacities. */
static int attempt(const call *c) {
  tvmops_session *session = c->session;
  for (int n = 0; n < c->signature->dim_count; n++) c->values[n] = c->terms[n].high;
  int status = provide_for(session, c->entry, c->terms, true);
  if (!status) status = place_arguments(c);
  if (status) return status;
  return tvmops_perform(&session->variant->programs[c->entry].main, &session->space,
                        session->entries[c->entry].constants, session->io);
}

/* A size that no output has gets a larger capacity here, and the run starts again. */
static int attempt_until_it_fits(const call *c) {
  const tvmops_signature *signature = c->signature;
  int64_t *capacities = c->session->entries[c->entry].capacities;
  for (;;) {
    for (int n = 0; n < signature->dim_count; n++) {
      const tvmops_dim *dim = &signature->dims[n];
      int64_t most = dim->role == TVMOPS_INTERNAL ? capacities[n] : c->terms[n].high;
      if (dim->role != TVMOPS_GIVEN) c->terms[n] = (tvmops_range){dim->min, tvmops_max(most, dim->min)};
    }
    int status = tvmops_evaluate(signature, c->terms), n = 0;
    if (!status) status = attempt(c);
    if (status != TVMOPS_NO_ROOM) return status;
    while (c->values[n] <= c->terms[n].high) n++;
    if (signature->dims[n].role != TVMOPS_INTERNAL) return status;
    capacities[n] = tvmops_min(c->values[n] + c->values[n] / 2, signature->dims[n].max);
  }
}

/* Gives the caller the decided sizes, and leaves the outputs' true byte counts in `terms`. */
static int report(const call *c, int64_t *sizes, int status) {
  const tvmops_signature *signature = c->signature;
  bool finished = !status;
  for (int n = signature->dim_count - 1; n >= 0; n--) {
    const tvmops_dim *dim = &signature->dims[n];
    if (dim->role == TVMOPS_DECIDED && c->values[n] > sizes[dim->field])
      status = tvmops_fail(TVMOPS_NO_ROOM, "%s: '%s' needs a capacity of %" PRId64 ", not %" PRId64
                           "; make room in the outputs, and run again",
                           signature->name, dim->name, c->values[n], sizes[dim->field]);
    if (dim->role != TVMOPS_GIVEN) sizes[dim->field] = c->values[n];
    c->terms[n].low = c->terms[n].high = c->values[n];
  }
  if (finished && !status) status = tvmops_evaluate(signature, c->terms);
  for (int n = signature->inputs; !status && n < signature->count; n++)
    if (c->terms[signature->arguments[n].bytes].high > c->rooms[n])
      status = tvmops_fail(TVMOPS_NO_ROOM, "%s: %s is larger at the sizes that the data decides than "
                           "at their capacities; make room, and run again",
                           signature->name, signature->arguments[n].name);
  return status;
}

static int run(const call *c, int64_t *sizes, void *stream) {
  const tvmops_signature *signature = c->signature;
  tvmops_session *session = c->session;
  int count = signature->dim_count;
  bool decides = count && signature->dims[count - 1].role != TVMOPS_GIVEN;
  session->space.stream = stream;
  session->space.sizes = c->values;
  session->space.run = session->entries[c->entry].runs;
  int status = decides ? attempt_until_it_fits(c) : attempt(c);
  if (decides && (!status || status == TVMOPS_NO_ROOM)) status = report(c, sizes, status);
  /* The next attempt must draw the same random numbers, or it might need yet more room. */
  if (status != TVMOPS_NO_ROOM) session->entries[c->entry].runs++;
  for (int n = signature->inputs; !status && n < signature->count; n++) {
    int64_t bytes = c->terms[signature->arguments[n].bytes].high;
    if (bytes && session->io[n] != c->arrays[n])
      status = tvmops_copy(c->arrays[n], session->io[n], bytes, stream);
  }
  return status;
}

int tvmops_claim(tvmops_session *session) {
  if (!session) return tvmops_fail(TVMOPS_BAD_ARGUMENT, "the context is null");
  if (atomic_exchange(&session->running, true))
    return tvmops_fail(TVMOPS_BAD_ARGUMENT, "the context is running; give each thread its own");
  int status = tvmops_enter();
  if (status) atomic_store(&session->running, false);
  return status;
}

int tvmops_release(tvmops_session *session, int status) {
  tvmops_leave();
  atomic_store(&session->running, false);
  return status;
}

int tvmops_call(tvmops_session *session, int entry, int64_t *sizes, void *const *arrays,
                void *stream) {
  int status = tvmops_claim(session);
  return status ? status : tvmops_release(session, tvmops_call_claimed(session, entry, sizes, arrays, stream));
}

int tvmops_call_claimed(tvmops_session *session, int entry, int64_t *sizes, void *const *arrays,
                        void *stream) {
  if (entry < 0 || entry >= tvmops_library.entry_count)
    return tvmops_fail(TVMOPS_BAD_ARGUMENT, "there is no entry %d; they are numbered from 0 to %d",
                       entry, tvmops_library.entry_count - 1);
  if (!arrays) return tvmops_fail(TVMOPS_BAD_ARGUMENT, "the list of arrays is null");
  const tvmops_signature *signature = &tvmops_library.signatures[entry];
  tvmops_range terms[signature->term_count];
  int64_t rooms[signature->count], values[signature->dim_count + 1];
  int status = tvmops_measure(signature, sizes, terms);
  for (int n = 0; !status && n < signature->count; n++)
    rooms[n] = terms[signature->arguments[n].bytes].high;
  if (!status) status = check_arguments(signature, rooms, arrays);
  call c = {session, entry, signature, arrays, rooms, terms, values};
  return status ? status : run(&c, sizes, stream);
}

/* Entries may bound one Dim differently, so a size is refused only if none of them takes it. */
static int check_field(int field, int64_t value) {
  const tvmops_signature *owner = NULL;
  const tvmops_dim *widest = NULL;
  for (int entry = 0; entry < tvmops_library.entry_count; entry++) {
    const tvmops_signature *signature = &tvmops_library.signatures[entry];
    for (int n = 0; n < signature->dim_count; n++) {
      const tvmops_dim *dim = &signature->dims[n];
      if (dim->field != field) continue;
      if (value >= 0 && (value <= dim->max || dim->role != TVMOPS_GIVEN)) return TVMOPS_OK;
      if (!widest || dim->max > widest->max) owner = signature, widest = dim;
    }
  }
  return tvmops_out_of_range(owner, widest, value);
}

int tvmops_reserve(tvmops_session *session, const int64_t *sizes) {
  if (!session) return tvmops_fail(TVMOPS_BAD_ARGUMENT, "the context is null");
  if (!sizes) return tvmops_fail(TVMOPS_BAD_ARGUMENT, "`sizes` is null");
  int status = TVMOPS_OK;
  for (int field = 0; !status && field < tvmops_library.field_count; field++)
    status = check_field(field, sizes[field]);
  if (status || (status = tvmops_claim(session))) return status;
  for (int entry = 0; !status && entry < tvmops_library.entry_count; entry++)
    status = tvmops_reserve_entry(session, entry, sizes, true);
  if (!status) tvmops_start_threads(&session->space);
  return tvmops_release(session, status);
}
