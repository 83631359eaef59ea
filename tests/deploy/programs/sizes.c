/* Uses a library with open sizes, and counts allocations. It prints what goes wrong. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "open.h"

#define EXPECT(condition) \
  if (!(condition)) printf("line %d: %s (%s)\n", __LINE__, #condition, open_last_error())

static int allocations;
void *__real_aligned_alloc(size_t, size_t), *__real_malloc(size_t), *__real_calloc(size_t, size_t);
void *__wrap_aligned_alloc(size_t a, size_t n) { return allocations++, __real_aligned_alloc(a, n); }
void *__wrap_malloc(size_t n) { return allocations++, __real_malloc(n); }
void *__wrap_calloc(size_t n, size_t size) { return allocations++, __real_calloc(n, size); }

static void scores(open_context *context) {
  static float x[300 * 4], y[300 * 300];
  for (int n = 0; n < 300 * 4; n++) x[n] = 1;
  open_sizes sizes = {.tokens = 300};
  EXPECT(open_reserve(context, &sizes) == OPEN_OK);
  int before = allocations;
  for (int tokens = 0; tokens <= 300; tokens += 1 + tokens / 3) {
    int64_t shape[2];
    sizes.tokens = tokens;
    EXPECT(open_scores_shapes(&sizes, shape) == OPEN_OK && shape[0] == tokens && shape[1] == tokens);
    y[tokens * tokens] = -1;
    EXPECT(open_scores(context, &sizes, x, y) == OPEN_OK && y[tokens * tokens] == -1);
    for (int n = 0; n < tokens * tokens; n++) EXPECT(y[n] == 16 * tokens);
  }
  EXPECT(allocations == before);
  sizes.tokens = 513;
  EXPECT(open_scores(context, &sizes, x, y) == OPEN_BAD_SIZE);
  EXPECT(strstr(open_last_error(), "'tokens' must be from 0 to 512, not 513"));
  EXPECT(open_reserve(context, &sizes) == OPEN_BAD_SIZE);
  sizes.tokens = -1;
  EXPECT(open_scores_shapes(&sizes, NULL) == OPEN_BAD_SIZE);
  EXPECT(open_scores(context, NULL, x, y) == OPEN_BAD_ARGUMENT);
}

static void positions(open_context *context) {
  float x[] = {0, 5, 0, 7, 7, 0};
  int64_t at[] = {-1, -1, -1, -1, -1};
  open_sizes sizes = {.tokens = 6, .nonzero_size = 2};
  EXPECT(open_positions(context, &sizes, x, at) == OPEN_NEEDS_ROOM && sizes.nonzero_size == 3);
  EXPECT(at[2] == -1);
  sizes.nonzero_size = 5;
  EXPECT(open_positions(context, &sizes, x, at) == OPEN_OK && sizes.nonzero_size == 3);
  EXPECT(at[0] == 1 && at[1] == 3 && at[2] == 4);
}

int main(void) {
  open_context *context = open_create(2);
  scores(context);
  positions(context);
  open_destroy(context);
}
