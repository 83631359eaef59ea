/* The CPUs that this thread's work may use. `usable_cpus` of core/affinity.py is its twin.
 *
 * With OMP_PROC_BIND, an OpenMP runtime binds the first thread to one of its places as it loads,
 * and later threads inherit that mask. The places together are the mask that the process had.
 * Define _GNU_SOURCE first.
 */
#ifndef TVMOPS_AFFINITY_H
#define TVMOPS_AFFINITY_H

#include <dlfcn.h>
#include <link.h>
#include <sched.h>
#include <stdbool.h>
#include <string.h>

/* A program that is linked without libdl sees no OpenMP runtime. */
#pragma weak dlopen
#pragma weak dlsym
#pragma weak dlclose

enum { TVMOPS_MOST_OPENMPS = 8 };

typedef struct {
  int count;
  const char *paths[TVMOPS_MOST_OPENMPS];
} tvmops_openmps;

static int tvmops_note_openmp(struct dl_phdr_info *library, size_t size, void *data) {
  tvmops_openmps *found = data;
  const char *path = library->dlpi_name;
  (void)size;
  if (strstr(path, "/libgomp") || strstr(path, "/libomp") || strstr(path, "/libiomp"))
    found->paths[found->count++] = path;
  return found->count == TVMOPS_MOST_OPENMPS;
}

/* Adds all of a runtime's places to `usable`, if `own` is one of them. */
static void tvmops_add_places(void *openmp, const cpu_set_t *own, cpu_set_t *usable) {
  int (*places)(void) = dlsym(openmp, "omp_get_num_places");
  int (*size_of)(int) = dlsym(openmp, "omp_get_place_num_procs");
  void (*list)(int, int *) = dlsym(openmp, "omp_get_place_proc_ids");
  cpu_set_t all = *usable, place;
  bool bound = false;
  for (int n = places && size_of && list ? places() : 0; n--;) {
    int size = size_of(n), cpus[size + 1];
    list(n, cpus);
    CPU_ZERO(&place);
    while (size--) CPU_SET(cpus[size], &place);
    bound |= CPU_EQUAL(&place, own);
    CPU_OR(&all, &all, &place);
  }
  if (bound) *usable = all;
}

/* False if the system does not tell. */
static bool tvmops_usable_cpus(cpu_set_t *usable) {
  cpu_set_t own;
  tvmops_openmps found = {0};
  if (sched_getaffinity(0, sizeof own, &own)) return false;
  *usable = own;
  if (dlopen) dl_iterate_phdr(tvmops_note_openmp, &found);
  while (found.count--) {
    void *openmp = dlopen(found.paths[found.count], RTLD_LAZY | RTLD_NOLOAD);
    if (!openmp) continue;
    tvmops_add_places(openmp, &own, usable);
    dlclose(openmp);
  }
  return true;
}

#endif
