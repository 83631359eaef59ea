/* Creates, runs and destroys the contexts of an exported library.
 *
 * The weights, the folded constants and the device's code are shared: the first context sets them
 * up, and the last takes them down. Each context has its own arena.
 */
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "exported.h"

enum { MAX_THREADS = 256, LINE_BYTES = 64, GPU_VECTOR_BYTES = 16 };

struct tvmops_session {
  tvmops_variant *variant;
  tvmops_workspace space;
  void ***constants; /* for each entry */
  int64_t *runs;     /* how many each entry has had */
  void *staging;     /* stands in for the arguments that kernels cannot use as they are */
  int64_t staging_bytes;
  atomic_bool running;
  void *io[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const char *weights;
static int sessions;

static int64_t room(int64_t bytes) { return (bytes + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES; }

static int no_memory(void) { return tvmops_fail(TVMOPS_NO_MEMORY, "out of memory"); }

static void **addresses_of(const tvmops_variant *variant, const int *blocks) {
  int count = 0;
  while (blocks[count] >= 0) count++;
  void **table = calloc(count + 1, sizeof *table);
  for (int n = 0; table && n < count; n++) table[n] = variant->addresses[blocks[n]];
  return table;
}

static int execute(const tvmops_function *function, const tvmops_workspace *space,
                   void *const *constants, void *const *io) {
  int check = 0;
  int64_t index = 0;
  int status = tvmops_execute(function, space, constants, io, &check, &index);
  if (status || !check) return status;
  const tvmops_fault *fault = &function->faults[check - 1];
  if (!fault->after) return tvmops_fail(fault->status, "%s", fault->before);
  return tvmops_fail(fault->status, "%s%" PRId64 "%s", fault->before, index, fault->after);
}

static void free_block(tvmops_variant *variant, int n) {
  if (tvmops_on_gpu || variant->blocks[n].offset < 0) tvmops_free(variant->addresses[n]);
  variant->addresses[n] = NULL;
}

static void close_variant(tvmops_variant *variant) {
  for (int n = 0; n < variant->block_count; n++) free_block(variant, n);
  tvmops_unload_code(variant);
}

static int fold(const tvmops_session *session, const tvmops_program *program) {
  void **given = addresses_of(session->variant, program->prepare.constants);
  void **folded = addresses_of(session->variant, program->folded);
  int status =
      given && folded ? execute(&program->prepare, &session->space, given, folded) : no_memory();
  free(given);
  free(folded);
  return status;
}

static int open_variant(const tvmops_session *session) {
  tvmops_variant *variant = session->variant;
  int status = tvmops_load_code(variant);
  for (int n = 0; !status && n < variant->block_count; n++) {
    const tvmops_block *block = &variant->blocks[n];
    status = block->offset < 0
                 ? tvmops_allocate(block->bytes, &variant->addresses[n])
                 : tvmops_place(weights + block->offset, block->bytes, &variant->addresses[n]);
  }
  for (int n = 0; !status && n < tvmops_library.entry_count; n++)
    if (variant->programs[n].prepare.code) status = fold(session, &variant->programs[n]);
  if (!status) status = tvmops_wait();
  for (int n = 0; n < variant->block_count; n++)
    if (!variant->blocks[n].kept) free_block(variant, n);
  return status;
}

static tvmops_variant *choose(const char *target) {
  tvmops_variant *best = NULL;
  int highest = 0, candidates = 0;
  for (int n = 0; n < tvmops_library.variant_count && highest < 2; n++) {
    tvmops_variant *variant = &tvmops_library.variants[n];
    if (target && strcmp(target, variant->target)) continue;
    int fitness = tvmops_fitness(variant);
    if (fitness > highest) best = variant, highest = fitness;
    candidates++;
  }
  if (!candidates)
    tvmops_fail(TVMOPS_BAD_ARGUMENT, "the library has no code for %s; its manifest lists its targets",
                target);
  return best;
}

/* A path is checked even if the weights are mapped already. */
static int open_weights(const char *path) {
  const char *mapped = tvmops_library.weights;
  if (mapped && path)
    return tvmops_fail(TVMOPS_BAD_ARGUMENT, "the library holds its weights, and cannot use %s", path);
  if (weights && !path) return TVMOPS_OK;
  if (!mapped && tvmops_map_weights(path, &mapped)) return tvmops_last_status();
  if (weights) tvmops_unmap_weights(mapped);
  else weights = mapped;
  return TVMOPS_OK;
}

/* The lock is held, and the device entered. */
static void take_down(tvmops_session *session) {
  tvmops_free(session->space.arena);
  tvmops_free(session->staging);
  for (int n = 0; session->constants && n < tvmops_library.entry_count; n++)
    free(session->constants[n]);
  free(session->constants);
  free(session->runs);
  if (!--session->variant->users) close_variant(session->variant);
  if (!--sessions) {
    tvmops_stop();
    if (weights && !tvmops_library.weights) tvmops_unmap_weights(weights);
    weights = NULL;
  }
  free(session);
}

static int set_up(tvmops_session *session, int threads, const char *path) {
  tvmops_variant *variant = session->variant;
  tvmops_workspace *space = &session->space;
  void *arena = NULL;
  *space = (tvmops_workspace){NULL, variant->arena_bytes, variant->scratch_bytes, threads, NULL, 0, 0};
  /* If the system has no random bytes, those that the export drew remain. */
  if (getrandom(&space->salt, sizeof space->salt, GRND_NONBLOCK) < 0) space->salt = 0;
  int status = open_weights(path);
  if (!status) status = tvmops_allocate(space->arena_bytes + space->scratch_bytes * threads, &arena);
  space->arena = arena;
  /* On a CPU this takes addresses only, until a run touches them. */
  if (!status && !tvmops_on_gpu) status = tvmops_allocate(session->staging_bytes, &session->staging);
  if (!status && variant->users == 1) status = open_variant(session);
  if (status) return status;
  if (!(session->runs = calloc(tvmops_library.entry_count, sizeof *session->runs)))
    return no_memory();
  if (!(session->constants = calloc(tvmops_library.entry_count, sizeof *session->constants)))
    return no_memory();
  for (int n = 0; n < tvmops_library.entry_count; n++)
    if (!(session->constants[n] = addresses_of(variant, variant->programs[n].main.constants)))
      return no_memory();
  return TVMOPS_OK;
}

static tvmops_session *new_session(tvmops_variant *variant) {
  int most = 0;
  int64_t staging_bytes = 0;
  for (int entry = 0; entry < tvmops_library.entry_count; entry++) {
    const tvmops_signature *signature = &tvmops_library.signatures[entry];
    int64_t bytes = 0;
    for (int n = tvmops_on_gpu ? 0 : signature->inputs; n < signature->count; n++)
      bytes += room(signature->arguments[n].bytes);
    if (signature->count > most) most = signature->count;
    if (bytes > staging_bytes) staging_bytes = bytes;
  }
  tvmops_session *session = calloc(1, sizeof *session + most * sizeof *session->io);
  if (!session) return no_memory(), NULL;
  session->variant = variant;
  session->staging_bytes = staging_bytes;
  variant->users++;
  sessions++;
  return session;
}

tvmops_session *tvmops_create(int threads, const char *path, const char *target) {
  if (threads < 0 || threads > MAX_THREADS) {
    tvmops_fail(TVMOPS_BAD_ARGUMENT, "threads must be from 1 to %d, or 0 for all cores, not %d",
                MAX_THREADS, threads);
    return NULL;
  }
  if (!threads) threads = tvmops_default_threads();
  tvmops_session *session = NULL;
  pthread_mutex_lock(&lock);
  if (!tvmops_start() && !tvmops_enter()) {
    tvmops_variant *variant = choose(target);
    session = variant ? new_session(variant) : NULL;
    if (session && set_up(session, threads < MAX_THREADS ? threads : MAX_THREADS, path)) {
      take_down(session);
      session = NULL;
    }
    tvmops_leave();
  }
  pthread_mutex_unlock(&lock);
  if (session) tvmops_fail(TVMOPS_OK, "%s", ""); /* forgets why other variants did not fit */
  return session;
}

void tvmops_destroy(tvmops_session *session) {
  if (!session) return;
  pthread_mutex_lock(&lock);
  bool entered = !tvmops_enter();
  take_down(session);
  if (entered) tvmops_leave();
  pthread_mutex_unlock(&lock);
}

const char *tvmops_target(const tvmops_session *session) {
  if (!session) tvmops_fail(TVMOPS_BAD_ARGUMENT, "the context is null");
  return session ? session->variant->target : NULL;
}

/* The first of the arguments `from` up to `to` that shares memory with argument `n`, or -1. */
static int overlapping(const tvmops_argument *all, void *const *arrays, int n, int from, int to) {
  uintptr_t start = (uintptr_t)arrays[n], end = start + all[n].bytes;
  for (int other = from; other < to && start < end; other++) {
    uintptr_t low = (uintptr_t)arrays[other], high = low + all[other].bytes;
    if (low < high && low < end && start < high) return other;
  }
  return -1;
}

static int check_arguments(const tvmops_signature *signature, void *const *arrays) {
  const tvmops_argument *all = signature->arguments;
  for (int n = 0; n < signature->count; n++) {
    if (!all[n].bytes) continue;
    if (!arrays[n])
      return tvmops_fail(TVMOPS_BAD_ARGUMENT, "%s: %s is null", signature->name, all[n].name);
    if ((uintptr_t)arrays[n] % all[n].item_bytes)
      return tvmops_fail(TVMOPS_BAD_ARGUMENT, "%s: %s must start on a multiple of %d bytes",
                         signature->name, all[n].name, all[n].item_bytes);
    int other = overlapping(all, arrays, n, signature->inputs, n);
    if (other >= 0)
      return tvmops_fail(TVMOPS_BAD_ARGUMENT, "%s: %s and %s overlap, and both are written",
                         signature->name, all[other].name, all[n].name);
  }
  return TVMOPS_OK;
}

/* An output that overlaps an input is staged, as a kernel may write what a later one reads. */
static int run(tvmops_session *session, int entry, void *const *arrays, void *stream) {
  const tvmops_signature *signature = &tvmops_library.signatures[entry];
  const tvmops_argument *all = signature->arguments;
  int64_t used = 0;
  int status = TVMOPS_OK;
  for (int n = 0; !status && n < signature->count; n++) {
    bool written = n >= signature->inputs;
    bool askew = tvmops_on_gpu && all[n].bytes && (uintptr_t)arrays[n] % GPU_VECTOR_BYTES;
    session->io[n] = arrays[n];
    if (!askew && !(written && overlapping(all, arrays, n, 0, signature->inputs) >= 0)) continue;
    if (!session->staging && tvmops_allocate(session->staging_bytes, &session->staging))
      return tvmops_last_status();
    session->io[n] = (char *)session->staging + used;
    used += room(all[n].bytes);
    if (!written) status = tvmops_copy(session->io[n], arrays[n], all[n].bytes, stream);
  }
  session->space.stream = stream;
  session->space.run = session->runs[entry]++;
  if (!status)
    status = execute(&session->variant->programs[entry].main, &session->space,
                     session->constants[entry], session->io);
  for (int n = signature->inputs; !status && n < signature->count; n++)
    if (session->io[n] != arrays[n])
      status = tvmops_copy(arrays[n], session->io[n], all[n].bytes, stream);
  return status;
}

int tvmops_call(tvmops_session *session, int entry, void *const *arrays, void *stream) {
  if (!session) return tvmops_fail(TVMOPS_BAD_ARGUMENT, "the context is null");
  if (entry < 0 || entry >= tvmops_library.entry_count)
    return tvmops_fail(TVMOPS_BAD_ARGUMENT, "there is no entry %d; they are numbered from 0 to %d",
                       entry, tvmops_library.entry_count - 1);
  if (!arrays) return tvmops_fail(TVMOPS_BAD_ARGUMENT, "the list of arrays is null");
  int status = check_arguments(&tvmops_library.signatures[entry], arrays);
  if (status) return status;
  if (atomic_exchange(&session->running, true))
    return tvmops_fail(TVMOPS_BAD_ARGUMENT, "the context is running; give each thread its own");
  if (!(status = tvmops_enter())) {
    status = run(session, entry, arrays, stream);
    tvmops_leave();
  }
  atomic_store(&session->running, false);
  return status;
}
