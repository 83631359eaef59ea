/* The two loops whose speeds are a CPU's roofline. Built for the CPU that runs them. */

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

enum { LANES = VECTOR_BYTES / sizeof(float), CHAINS = REGISTERS * 3 / 4, STREAMS = 4 };

/* Results are written here, so that the compiler cannot drop the work. */
static _Thread_local volatile vector sink;
static volatile float half = 0.5f;

/* Independent chains of multiply-adds, all in registers. Returns how many flops it did. */
EXPORT int64_t multiply_add(int64_t steps) {
  vector factor = (vector){0} + half, chains[CHAINS];
#pragma GCC unroll 32
  for (int n = 0; n < CHAINS; n++) chains[n] = factor * (float)n;
  for (int64_t step = 0; step < steps; step++) {
#pragma GCC unroll 32
    for (int n = 0; n < CHAINS; n++) chains[n] = chains[n] * factor + factor;
  }
#pragma GCC unroll 32
  for (int n = 0; n < CHAINS; n++) sink = chains[n];
  return 2 * steps * CHAINS * LANES;
}

/* Reads aligned memory once, in several streams, which a prefetcher serves better than one.
   Returns how many bytes it read. */
EXPORT int64_t read_through(const vector *data, int64_t nbytes) {
  int64_t length = nbytes / (STREAMS * VECTOR_BYTES);
  vector totals[STREAMS] = {{0}};
  for (int64_t at = 0; at < length; at++) {
#pragma GCC unroll 8
    for (int n = 0; n < STREAMS; n++) totals[n] += data[n * length + at];
  }
#pragma GCC unroll 8
  for (int n = 0; n < STREAMS; n++) sink = totals[n];
  return length * STREAMS * VECTOR_BYTES;
}
