/* The CPU as the device of an exported library. It is built for the architecture's baseline. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../runtime.h"
#include "cpu_features.h"
#include "exported.h"

const bool tvmops_on_gpu = false;

int tvmops_fitness(const tvmops_variant *variant) {
  char missing[512] = "";
  size_t length = 0;
  for (const tvmops_feature *feature = variant->features; feature->name; feature++)
    if (length < sizeof missing && !tvmops_present(feature))
      length += snprintf(missing + length, sizeof missing - length, "%s%s", length ? ", " : "",
                         feature->name);
  if (!length) return 2;
  tvmops_fail(TVMOPS_UNAVAILABLE,
              "this CPU lacks %s, which the code for %s needs; export for an older CPU too",
              missing, variant->target);
  return 0;
}

int tvmops_start(void) { return TVMOPS_OK; }
int tvmops_enter(void) { return TVMOPS_OK; }
void tvmops_leave(void) {}
int tvmops_wait(void) { return TVMOPS_OK; }
int tvmops_load_code(const tvmops_variant *variant) { return (void)variant, TVMOPS_OK; }
void tvmops_unload_code(const tvmops_variant *variant) { (void)variant; }
void tvmops_stop(void) { tvmops_dismiss(); }
void tvmops_free(void *block) { free(block); }

static void idle(void *const *args, void *scratch, int64_t task) { (void)args, (void)scratch, (void)task; }

int tvmops_open_workspace(tvmops_workspace *space) { return (void)space, TVMOPS_OK; }

void tvmops_close_workspace(tvmops_workspace *space) { (void)space; }

void tvmops_start_threads(const tvmops_workspace *space) {
  tvmops_context context = {.scratch = space->arena, .threads = space->threads};
  tvmops_launch(&context, idle, NULL, space->threads);
}

int tvmops_allocate(int64_t bytes, void **block) {
  if ((*block = aligned_alloc(64, bytes / 64 * 64 + 64))) return TVMOPS_OK;
  return tvmops_fail(TVMOPS_NO_MEMORY, "out of memory for %lld bytes", (long long)bytes);
}

int tvmops_place(const char *weights, int64_t bytes, void **block) {
  (void)bytes;
  *block = (void *)weights;
  return TVMOPS_OK;
}

int tvmops_copy(void *to, const void *from, int64_t bytes, void *stream) {
  (void)stream;
  memcpy(to, from, bytes);
  return TVMOPS_OK;
}

int tvmops_execute(const tvmops_function *function, const tvmops_workspace *space,
                   void *const *constants, void *const *io, int *check, int64_t *index) {
  tvmops_context context = {
      .constants = constants,
      .arena = space->arena,
      .scratch = space->arena + space->arena_bytes,
      .scratch_bytes = space->scratch_bytes,
      .threads = space->threads,
      .launch = tvmops_launch,
      .salt = space->salt,
      .run = space->run,
      .sizes = space->sizes,
  };
  *check = ((tvmops_entry)function->code)(&context, io);
  *index = context.fault;
  return TVMOPS_OK;
}
