/* Two static exports in one program. It counts the allocations of later runs, and its threads. */
#include <assert.h>
#include <dirent.h>
#include <malloc.h>
#include <stdio.h>
#include <unistd.h>

#include "halve.h"
#include "twice.h"

static int threads(void) {
  int count = -2;
  DIR *tasks = opendir("/proc/self/task");
  while (readdir(tasks)) count++;
  closedir(tasks);
  return count;
}

static int allocations;
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_aligned_alloc(size_t, size_t);
void *__wrap_malloc(size_t a) { return allocations++, __real_malloc(a); }
void *__wrap_calloc(size_t a, size_t b) { return allocations++, __real_calloc(a, b); }
void *__wrap_aligned_alloc(size_t a, size_t b) { return allocations++, __real_aligned_alloc(a, b); }

static float x[TWICE_RUN_X_SIZE], y[TWICE_RUN_X_SIZE];

int main(void) {
  twice_context *twice = twice_create(2);
  halve_context *halve = halve_create(2);
  assert(twice && halve && allocations);
  allocations = 0;
  x[5] = 3;
  assert(!twice_run(twice, x, y) && !twice_run(twice, y, y) && !halve_run(halve, y, x));
  int busy = threads();
  twice_destroy(twice);
  halve_destroy(halve);
  for (int n = 0; n < 1000 && threads() > 1; n++) usleep(1000); /* /proc lags behind a join */
  printf("%g %g %d %d %d", y[5], x[5], allocations, busy, threads());
}
