/* A golden snapshot written by tvmops. Each array holds the exact bits of its elements, in
 * row-major order: memcpy them into an array of the dtype that its entry in the table names. */
#ifndef ${GUARD}
#define ${GUARD}

#include <stddef.h>
#include <stdint.h>

#ifndef TVMOPS_GOLDEN_ARRAY
#define TVMOPS_GOLDEN_ARRAY
typedef struct {
  const char *group, *name, *dtype;
  int rank;
  const int64_t *shape;
  size_t count, bytes;
  const void *bits;
} tvmops_golden_array;
#endif

#ifdef __GNUC__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-const-variable"
#endif

static const char ${prefix}_operator[] = ${operator};
static const char ${prefix}_attributes[] = ${attributes};
static const uint64_t ${prefix}_seed = ${seed}u;

${definitions}

enum { ${prefix}_count = ${count} };
static const tvmops_golden_array ${prefix}_arrays[] = {
${entries}
};

#ifdef __GNUC__
#pragma GCC diagnostic pop
#endif

#endif
