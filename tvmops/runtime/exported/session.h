/* A session is what the exported header calls a context. sessions.c makes it, and calls.c runs it. */
#ifndef TVMOPS_SESSION_H
#define TVMOPS_SESSION_H

#include <stdatomic.h>

#include "exported.h"

typedef struct {
  void *start;
  int64_t bytes;
} tvmops_memory;

typedef struct {
  void **constants;
  int64_t runs;        /* how many it has had */
  int64_t *capacities; /* for each Dim; 0 unless it is TVMOPS_INTERNAL */
} tvmops_entry_state;

typedef struct tvmops_buffer tvmops_buffer;
typedef struct {
  tvmops_buffer *buffers; /* null before a first run */
  int64_t length, capacity, reserved;
} tvmops_state;

struct tvmops_session {
  tvmops_variant *variant;
  tvmops_workspace space;
  tvmops_entry_state *entries;
  tvmops_memory working; /* the arena, and then each thread's scratch */
  tvmops_memory staging; /* stands in for the arguments that kernels cannot use as they are */
  tvmops_state state;
  atomic_bool running;
  void *io[];
};

/* Calls a generated function, and turns a check that it fails into a status and a message. */
int tvmops_perform(const tvmops_function *, const tvmops_workspace *, void *const *constants,
                   void *const *io);

/* Between these two, no other thread runs on the context. The second returns `status`. */
int tvmops_claim(tvmops_session *);
int tvmops_release(tvmops_session *, int status);
int tvmops_call_claimed(tvmops_session *, int entry, int64_t *sizes, void *const *arrays, void *stream);

void tvmops_clear_state(tvmops_state *);

/* Makes `space` hold so much. */
int tvmops_provide(tvmops_session *, int64_t arena_bytes, int64_t scratch_bytes, bool spare);

/* Memory for any run of the entry up to `sizes`, which may be null if it has no Dim. */
int tvmops_reserve_entry(tvmops_session *, int entry, const int64_t *sizes, bool staging);

#endif
