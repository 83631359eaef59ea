/* Runs the functions of a compiled library for a process that cannot load it, as under qemu.
 *
 *   runner LIBRARY SYMBOL THREADS
 *
 * Standard input holds the constants, then one run after another: the bytes of its arena and of a
 * thread's scratch, a `fence`, and its arrays, of which the last is the context's `sizes`. A list
 * of arrays is its length, and for each its size and bytes. The answer to a run is the arrays'
 * bytes, its status, the index that failed a check, and the number of an array whose guard bytes
 * changed: 0 for none, and -1 for the working memory.
 */
#define _DEFAULT_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime.h"

enum { GUARD_BYTES = 256, POISON = 0xff };

/* Which end of an array touches a page that cannot be read. Otherwise it is on a cache line. */
typedef enum { NEITHER, START, END } fence;

/* `array` lies within the poison from `first` to `last`, which has such a page on each side. */
typedef struct {
  unsigned char *first, *array, *last;
  int64_t bytes;
} block;

typedef struct {
  int64_t count;
  block *blocks;
  void **arrays;
} list;

static void receive(void *place, int64_t bytes) {
  if (bytes && fread(place, bytes, 1, stdin) != 1) exit(0);
}

static block guarded(int64_t bytes, fence side) {
  int64_t page = getpagesize(), room = (bytes + 2 * GUARD_BYTES + page - 1) / page * page;
  unsigned char *whole = mmap(0, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (whole == MAP_FAILED || mprotect(whole + page, room, PROT_READ | PROT_WRITE)) abort();
  unsigned char *first = memset(whole + page, POISON, room);
  int64_t offset = side == NEITHER ? GUARD_BYTES : side == END ? room - bytes : 0;
  return (block){first, first + offset, first + room, bytes};
}

/* Frees it, and tells whether the poison around its array had changed. */
static int release(block held) {
  int changed = 0;
  for (unsigned char *at = held.first; at < held.array; at++) changed |= *at != POISON;
  for (unsigned char *at = held.array + held.bytes; at < held.last; at++) changed |= *at != POISON;
  munmap(held.first - getpagesize(), held.last - held.first + 2 * getpagesize());
  return changed;
}

static list receive_list(fence side) {
  list made;
  receive(&made.count, sizeof made.count);
  made.blocks = calloc(made.count + 1, sizeof *made.blocks);
  made.arrays = calloc(made.count + 1, sizeof *made.arrays);
  for (int64_t n = 0, bytes; n < made.count; n++) {
    receive(&bytes, sizeof bytes);
    made.blocks[n] = guarded(bytes, side);
    receive(made.arrays[n] = made.blocks[n].array, bytes);
  }
  return made;
}

int main(int argc, char **argv) {
  if (argc != 4) return 2;
  void *library = dlopen(argv[1], RTLD_NOW);
  tvmops_context context = {.entry = library ? (tvmops_entry)dlsym(library, argv[2]) : 0};
  if (!context.entry) return fputs(dlerror(), stderr), 2;
  context.threads = atoll(argv[3]);
  context.constants = receive_list(NEITHER).arrays;
  context.launch = tvmops_launch;
  for (;;) {
    struct { int64_t arena_bytes, scratch_bytes, side; } run;
    receive(&run, sizeof run);
    list io = receive_list(run.side);
    block arena = guarded(run.arena_bytes, NEITHER);
    block scratch = guarded(run.scratch_bytes * context.threads, NEITHER);
    context.arena = (char *)arena.array;
    context.scratch = (char *)scratch.array;
    context.scratch_bytes = run.scratch_bytes;
    context.sizes = io.arrays[io.count - 1];
    int64_t answer[3] = {context.entry(&context, io.arrays)};
    answer[1] = context.fault;
    for (int64_t n = 0; n < io.count; n++) fwrite(io.arrays[n], 1, io.blocks[n].bytes, stdout);
    for (int64_t n = 0; n < io.count; n++)
      if (release(io.blocks[n])) answer[2] = n + 1;
    if (release(arena) | release(scratch)) answer[2] = -1;
    fwrite(answer, sizeof answer, 1, stdout);
    free(io.blocks);
    free(io.arrays);
    fflush(stdout);
  }
}
