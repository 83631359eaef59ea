/* Finds the file of weights, maps it, and checks that it is the library's own. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "exported.h"

enum { FORMAT = 1 };

typedef struct {
  char magic[8];
  uint32_t format, header_bytes;
  uint64_t bytes, checksum;
  unsigned char digest[32];
} header;

/* The map of the process gives an absolute path, also where the library is part of a program. */
int tvmops_beside(const char *name, char path[TVMOPS_PATH_BYTES]) {
  char line[TVMOPS_PATH_BYTES + 128];
  uintptr_t self = (uintptr_t)tvmops_beside, start, end;
  int length = 0;
  FILE *maps = fopen("/proc/self/maps", "re");
  while (maps && !length && fgets(line, sizeof line, maps)) {
    const char *first = strchr(line, '/'), *last = strrchr(line, '/');
    if (first && sscanf(line, "%" SCNxPTR "-%" SCNxPTR, &start, &end) == 2 && start <= self &&
        self < end)
      length = snprintf(path, TVMOPS_PATH_BYTES, "%.*s/%s", (int)(last - first), first, name);
  }
  if (maps) fclose(maps);
  if (length > 0 && length < TVMOPS_PATH_BYTES) return TVMOPS_OK;
  return tvmops_fail(TVMOPS_UNAVAILABLE,
                     "cannot tell from /proc/self/maps which folder holds %s; give its path", name);
}

/* Each factor is odd, so no change to a single word goes unseen. */
static uint64_t checksum(const uint64_t *words, int64_t count) {
  uint64_t sum = 0;
  for (int64_t n = 0; n < count; n++) sum += words[n] * (2 * (uint64_t)n + 1);
  return sum;
}

static const char *objection(int file) {
  header head;
  if (read(file, &head, sizeof head) != sizeof head || memcmp(head.magic, "TVMOPSWT", 8))
    return "is not a file of weights";
  if (head.format > FORMAT) return "has a newer format than this library reads";
  if (memcmp(head.digest, tvmops_library.weights_digest, sizeof head.digest))
    return "holds the weights of another export";
  if (lseek(file, 0, SEEK_END) != (off_t)sizeof head + tvmops_library.weights_bytes)
    return "is truncated, or too long";
  return NULL;
}

static int refuse(const char *path, const char *why) {
  return tvmops_fail(TVMOPS_BAD_WEIGHTS, "%s %s; use the %s that was exported with this library",
                     path, why, tvmops_library.weights_file);
}

int tvmops_map_weights(const char *path, const char **weights) {
  char beside[TVMOPS_PATH_BYTES];
  if (!path && tvmops_beside(tvmops_library.weights_file, beside)) return tvmops_last_status();
  path = path ? path : beside;
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0)
    return tvmops_fail(TVMOPS_BAD_WEIGHTS, "cannot open the weights %s: %s", path, strerror(errno));
  const char *why = objection(file);
  size_t bytes = sizeof(header) + tvmops_library.weights_bytes;
  char *start = why ? NULL : mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0);
  int error = errno;
  close(file);
  if (why) return refuse(path, why);
  if (start == MAP_FAILED)
    return tvmops_fail(TVMOPS_NO_MEMORY, "cannot map the weights %s: %s", path, strerror(error));
  const uint64_t *words = (const uint64_t *)(start + sizeof(header));
  if (checksum(words, tvmops_library.weights_bytes / 8) != tvmops_library.weights_checksum) {
    munmap(start, bytes);
    return refuse(path, "is damaged");
  }
  *weights = start + sizeof(header);
  return TVMOPS_OK;
}

void tvmops_unmap_weights(const char *weights) {
  munmap((char *)weights - sizeof(header), sizeof(header) + tvmops_library.weights_bytes);
}
