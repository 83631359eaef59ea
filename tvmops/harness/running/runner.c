/* Runs the functions of a compiled library for a process that cannot load it, as under qemu.
 *
 *   runner LIBRARY SYMBOL ARENA_BYTES SCRATCH_BYTES THREADS
 *
 * Standard input holds the constants, then the arrays of one run after another. A list of arrays
 * is its length, and for each its size and bytes. The answer to a run is its status, the index
 * that failed a check, the number of an array whose guard bytes changed or 0, and the arrays' bytes.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

enum { GUARD_BYTES = 256, POISON = 0xff };

typedef struct {
  int64_t count, *sizes;
  void **arrays;
} list;

static void receive(void *place, int64_t bytes) {
  if (bytes && fread(place, bytes, 1, stdin) != 1) exit(0);
}

static char *guarded(int64_t bytes) {
  int64_t whole = (bytes + 2 * GUARD_BYTES + 63) / 64 * 64;
  char *block = aligned_alloc(64, whole);
  if (!block) abort();
  return (char *)memset(block, POISON, whole) + GUARD_BYTES;
}

static int intact(const unsigned char *array, int64_t bytes) {
  for (int n = 0; n < GUARD_BYTES; n++)
    if (array[-1 - n] != POISON || array[bytes + n] != POISON) return 0;
  return 1;
}

static list receive_list(void) {
  list made;
  receive(&made.count, sizeof made.count);
  made.sizes = calloc(made.count + 1, sizeof *made.sizes);
  made.arrays = calloc(made.count + 1, sizeof *made.arrays);
  for (int64_t n = 0; n < made.count; n++) {
    receive(&made.sizes[n], sizeof made.sizes[n]);
    receive(made.arrays[n] = guarded(made.sizes[n]), made.sizes[n]);
  }
  return made;
}

int main(int argc, char **argv) {
  if (argc != 6) return 2;
  void *library = dlopen(argv[1], RTLD_NOW);
  tvmops_context context = {.entry = library ? (tvmops_entry)dlsym(library, argv[2]) : 0};
  if (!context.entry) return fputs(dlerror(), stderr), 2;
  context.scratch_bytes = atoll(argv[4]);
  context.threads = atoll(argv[5]);
  context.arena = guarded(atoll(argv[3]));
  context.scratch = guarded(context.scratch_bytes * context.threads);
  context.constants = receive_list().arrays;
  context.launch = tvmops_launch;
  for (;;) {
    list io = receive_list();
    int64_t answer[3] = {context.entry(&context, io.arrays)};
    answer[1] = context.fault;
    for (int64_t n = 0; n < io.count; n++)
      if (!intact(io.arrays[n], io.sizes[n])) answer[2] = n + 1;
    fwrite(answer, sizeof answer, 1, stdout);
    for (int64_t n = 0; n < io.count; n++) {
      fwrite(io.arrays[n], 1, io.sizes[n], stdout);
      free((char *)io.arrays[n] - GUARD_BYTES);
    }
    free(io.sizes);
    free(io.arrays);
    fflush(stdout);
  }
}
