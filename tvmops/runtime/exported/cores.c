/* How many threads an exported library uses by default. `usable_cores` of core/limits.py is its twin. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../affinity.h"
#include "exported.h"

#ifndef TVMOPS_ROOT
#define TVMOPS_ROOT "" /* the folder that holds /proc and /sys */
#endif
#define CGROUPS TVMOPS_ROOT "/sys/fs/cgroup"

/* The number that the file starts with, or else -1. `second` gets the next, if there is one. */
static long read_numbers(const char *folder, const char *name, long *second) {
  char path[TVMOPS_PATH_BYTES];
  long first = -1, unused;
  if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return -1;
  FILE *file = fopen(path, "re");
  if (!file) return -1;
  if (fscanf(file, "%ld %ld", &first, second ? second : &unused) < 1) first = -1;
  fclose(file);
  return first;
}

/* Each core counts at the first of its hardware threads, of which a hybrid CPU's have one or two. */
static long physical_cores(void) {
  long cores = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    char folder[sizeof TVMOPS_ROOT + 64];
    snprintf(folder, sizeof folder, TVMOPS_ROOT "/sys/devices/system/cpu/cpu%d", cpu);
    if (access(folder, F_OK)) break;
    cores += read_numbers(folder, "topology/thread_siblings_list", NULL) == cpu;
  }
  return cores ? cores : sysconf(_SC_NPROCESSORS_ONLN);
}

/* `cores`, or the least quota of a control group and its ancestors in the hierarchy at `mount`. */
static long within_quotas(long cores, const char *mount, const char *group) {
  char folder[TVMOPS_PATH_BYTES];
  /* A container may have only its own part mounted, so the first names may be missing. */
  for (;; group = strchrnul(group + 1, '/')) {
    snprintf(folder, sizeof folder, "%s%s", mount, group);
    if (!*group || !access(folder, F_OK)) break;
  }
  for (; strlen(folder) >= strlen(mount); *strrchr(folder, '/') = 0) {
    long period = read_numbers(folder, "cpu.cfs_period_us", NULL);
    long quota = read_numbers(folder, period > 0 ? "cpu.cfs_quota_us" : "cpu.max",
                              period > 0 ? NULL : &period);
    if (quota > 0 && period > 0 && quota < cores * period) cores = (quota + period - 1) / period;
  }
  return cores;
}

/* Physical cores, within the affinity mask and the CPU quota of every control group above. */
int tvmops_default_threads(void) {
  long cores = physical_cores();
  cpu_set_t usable;
  if (tvmops_usable_cpus(&usable) && CPU_COUNT(&usable) < cores) cores = CPU_COUNT(&usable);
  char line[TVMOPS_PATH_BYTES], controllers[sizeof line + 2];
  FILE *groups = fopen(TVMOPS_ROOT "/proc/self/cgroup", "re");
  /* A line is "4:cpu,cpuacct:/a/b" in version 1, and "0::/a/b" in version 2. */
  while (groups && fgets(line, sizeof line, groups)) {
    char *rest = line;
    strsep(&rest, ":");
    const char *names = strsep(&rest, ":"), *group = strsep(&rest, "\n");
    if (!group) continue;
    snprintf(controllers, sizeof controllers, ",%s,", names);
    if (!*names) cores = within_quotas(cores, CGROUPS, group);
    if (strstr(controllers, ",cpu,")) cores = within_quotas(cores, CGROUPS "/cpu", group);
  }
  if (groups) fclose(groups);
  cores = within_quotas(within_quotas(cores, CGROUPS, ""), CGROUPS "/cpu", "");
  return cores > 1 ? (int)cores : 1;
}
