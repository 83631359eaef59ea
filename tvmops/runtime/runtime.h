/* The contract between compiled programs and the runtime that runs them. */
#ifndef TVMOPS_RUNTIME_H
#define TVMOPS_RUNTIME_H

#include <stdint.h>

/* Does one of a kernel's independent tasks. `scratch` belongs to the calling thread. */
typedef void (*tvmops_kernel)(void *const *args, void *scratch, int64_t task);

typedef struct tvmops_context tvmops_context;

/* Runs a whole graph on its inputs, then outputs. Returns 0, the number of a failed check, or
 * TVMOPS_INTERRUPTED or TVMOPS_NEEDS_ROOM. */
typedef int32_t (*tvmops_entry)(tvmops_context *, void *const *io);

/* What one run needs. Runs that overlap in time need a context each. */
struct tvmops_context {
  tvmops_entry entry;
  void *const *constants;
  char *arena;
  char *scratch; /* `threads` blocks of `scratch_bytes` */
  int64_t scratch_bytes;
  int64_t threads;
  int64_t fault; /* the index that failed a check */
  void (*launch)(const tvmops_context *, tvmops_kernel, void *const *args, int64_t tasks);
  int (*interrupted)(void); /* a run asks it now and then whether to stop; it may be null */
  int64_t salt, run;        /* what random nodes draw from: see graph/run_keys.py */
  int64_t *sizes; /* of each Dim. Where the data decides it: its capacity, and then its value */
};

/* With the second, a size in `sizes` has become its true value, which is more than its capacity. */
enum { TVMOPS_INTERRUPTED = -2, TVMOPS_NEEDS_ROOM = -3 };

/* The atoms of open sizes. Division rounds down, and takes a divisor below 1 for 1. */
static inline int64_t tvmops_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tvmops_max(int64_t a, int64_t b) { return a < b ? b : a; }
static inline int64_t tvmops_divide(int64_t a, int64_t b) {
  b = tvmops_max(b, 1);
  return a / b - (a % b < 0);
}

/* Follows about `operations`, of kernels or of a loop's round. `tally` counts them between questions. */
#define TVMOPS_POLL(tally, operations)                                                 \
  do {                                                                                 \
    if ((tally += operations) >= 1 << 20) {                                            \
      tally = 0;                                                                       \
      if (context->interrupted && context->interrupted()) return TVMOPS_INTERRUPTED;   \
    }                                                                                  \
  } while (0)

/* Runs every task once, on up to `threads` threads, and returns when all are done. */
void tvmops_launch(const tvmops_context *, tvmops_kernel, void *const *args, int64_t tasks);

/* Ends the pool's threads, while nothing runs. A later launch starts new ones. */
void tvmops_dismiss(void);

#endif
