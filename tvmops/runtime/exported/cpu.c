/* The CPU as the device of an exported library. It is built for the architecture's baseline. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../runtime.h"
#include "exported.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool present(const tvmops_feature *feature) {
  enum { OSXSAVE = 1 << 27 };
  unsigned words[4], saved = 0, high;
  __cpuid(1, words[0], words[1], words[2], words[3]);
  if (words[2] & OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  return (saved & feature->state) == feature->state &&
         __get_cpuid_count(feature->leaf, feature->subleaf, words, words + 1, words + 2, words + 3) &&
         words[feature->word] >> feature->bit & 1;
}
#else
#include <sys/auxv.h>

static bool present(const tvmops_feature *feature) {
  return getauxval(feature->leaf) >> feature->bit & 1;
}
#endif

const bool tvmops_on_gpu = false;

int tvmops_fitness(const tvmops_variant *variant) {
  char missing[512] = "";
  size_t length = 0;
  for (const tvmops_feature *feature = variant->features; feature->name; feature++)
    if (length < sizeof missing && !present(feature))
      length += snprintf(missing + length, sizeof missing - length, "%s%s", length ? ", " : "",
                         feature->name);
  if (!length) return 2;
  tvmops_fail(TVMOPS_UNAVAILABLE,
              "this CPU lacks %s, which the code for %s needs; export for an older CPU too",
              missing, variant->target);
  return 0;
}

/* How many of the two numbers the file starts with. */
static int read_numbers(const char *path, long *first, long *second) {
  FILE *file = fopen(path, "re");
  int count = file ? fscanf(file, "%ld %ld", first, second) : 0;
  if (file) fclose(file);
  return count;
}

/* Physical cores, within the affinity mask and the container's CPU quota. */
int tvmops_default_threads(void) {
  long cores = sysconf(_SC_NPROCESSORS_ONLN), siblings = 0, quota = 0, period = 0, unused;
  cpu_set_t allowed;
  if (read_numbers("/sys/devices/system/cpu/smt/active", &siblings, &unused) == 1 && siblings)
    cores /= 2;
  if (!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) < cores)
    cores = CPU_COUNT(&allowed);
  if (read_numbers("/sys/fs/cgroup/cpu.max", &quota, &period) != 2) {
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", &quota, &unused);
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", &period, &unused);
  }
  if (quota > 0 && period > 0 && quota < cores * period) cores = (quota + period - 1) / period;
  return cores > 1 ? (int)cores : 1;
}

int tvmops_start(void) { return TVMOPS_OK; }
int tvmops_enter(void) { return TVMOPS_OK; }
void tvmops_leave(void) {}
int tvmops_wait(void) { return TVMOPS_OK; }
int tvmops_load_code(const tvmops_variant *variant) { return (void)variant, TVMOPS_OK; }
void tvmops_unload_code(const tvmops_variant *variant) { (void)variant; }
void tvmops_stop(void) { tvmops_dismiss(); }
void tvmops_free(void *block) { free(block); }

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
  };
  *check = ((tvmops_entry)function->code)(&context, io);
  *index = context.fault;
  return TVMOPS_OK;
}
