/* Creates and destroys the contexts of an exported library.
 *
 * The weights, the folded constants and the device's code are shared: the first context sets them
 * up, and the last takes them down. Each context has its own arena.
 */
#define _GNU_SOURCE
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../runtime.h"
#include "session.h"

enum { MAX_THREADS = 256, WITHOUT_BLOCKING = 1 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const char *weights;
static int sessions;

static int no_memory(void) { return tvmops_fail(TVMOPS_NO_MEMORY, "out of memory"); }

static void **addresses_of(const tvmops_variant *variant, const int *blocks) {
  int count = 0;
  while (blocks[count] >= 0) count++;
  void **table = calloc(count + 1, sizeof *table);
  for (int n = 0; table && n < count; n++) table[n] = variant->addresses[blocks[n]];
  return table;
}

int tvmops_perform(const tvmops_function *function, const tvmops_workspace *space,
                   void *const *constants, void *const *io) {
  int check = 0;
  int64_t index = 0;
  int status = tvmops_execute(function, space, constants, io, &check, &index);
  if (status || !check) return status;
  if (check == TVMOPS_NEEDS_ROOM) return TVMOPS_NO_ROOM;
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
  int status = given && folded ? tvmops_perform(&program->prepare, &session->space, given, folded)
                               : no_memory();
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
  tvmops_clear_state(&session->state);
  tvmops_close_workspace(&session->space);
  tvmops_free(session->working.start);
  tvmops_free(session->staging.start);
  for (int n = 0; session->entries && n < tvmops_library.entry_count; n++) {
    free(session->entries[n].constants);
    free(session->entries[n].capacities);
  }
  free(session->entries);
  if (!--session->variant->users) close_variant(session->variant);
  if (!--sessions) {
    tvmops_stop();
    if (weights && !tvmops_library.weights) tvmops_unmap_weights(weights);
    weights = NULL;
  }
  free(session);
}

static int set_up_entry(tvmops_session *session, int entry) {
  tvmops_entry_state *state = &session->entries[entry];
  int dims = tvmops_library.signatures[entry].dim_count;
  state->constants = addresses_of(session->variant, session->variant->programs[entry].main.constants);
  state->capacities = calloc(dims + 1, sizeof *state->capacities);
  if (!state->constants || !state->capacities) return no_memory();
  /* On a CPU, staging takes addresses only, until a run touches them. */
  return dims ? TVMOPS_OK : tvmops_reserve_entry(session, entry, NULL, !tvmops_on_gpu);
}

static int set_up(tvmops_session *session, int threads, const char *path) {
  tvmops_variant *variant = session->variant;
  tvmops_workspace *space = &session->space;
  space->threads = threads;
  /* If the system has no random bytes, those that the export drew remain. glibc 2.17 has no getrandom. */
  if (syscall(SYS_getrandom, &space->salt, sizeof space->salt, WITHOUT_BLOCKING) < 0) space->salt = 0;
  int status = open_weights(path);
  if (!status) status = tvmops_open_workspace(space);
  if (!status && variant->users == 1) {
    status = tvmops_provide(session, variant->arena_bytes, variant->scratch_bytes, false);
    if (!status) status = open_variant(session);
  }
  if (status) return status;
  if (!(session->entries = calloc(tvmops_library.entry_count, sizeof *session->entries)))
    return no_memory();
  for (int n = 0; !status && n < tvmops_library.entry_count; n++) status = set_up_entry(session, n);
  return status;
}

static tvmops_session *new_session(tvmops_variant *variant) {
  int most = 0;
  for (int n = 0; n < tvmops_library.entry_count; n++)
    if (tvmops_library.signatures[n].count > most) most = tvmops_library.signatures[n].count;
  tvmops_session *session = calloc(1, sizeof *session + most * sizeof *session->io);
  if (!session) return no_memory(), NULL;
  session->variant = variant;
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
