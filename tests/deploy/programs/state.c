/* Uses a library that keeps a cache. It prints what goes wrong. */
#include <stdio.h>
#include <string.h>

#include "kept.h"

#define EXPECT(condition) \
  if (!(condition)) printf("line %d: %s (%s)\n", __LINE__, #condition, kept_last_error())

int main(void) {
  static float x[2 * 100 * 4];
  float total[2 * 4];
  for (int n = 0; n < 2 * 100 * 4; n++) x[n] = 1 + n / 400;
  kept_context *context = kept_create(1), *other = kept_create(1);
  kept_sizes sizes = {.batch = 2, .tokens = 100};
  for (int n = 1; n <= 7; n++) { /* it outgrows its room twice */
    EXPECT(kept_run(context, &sizes, x, total) == KEPT_OK);
    EXPECT(total[0] == 200 * n && total[7] == 400 * n && kept_length(context) == 100 * n);
  }
  EXPECT(kept_length(other) == 0 && kept_length(NULL) == -1);
  EXPECT(kept_truncate(context, 701) == KEPT_BAD_SIZE && kept_truncate(context, 5) == KEPT_OK);
  EXPECT(kept_run(context, &sizes, NULL, total) == KEPT_BAD_ARGUMENT);
  EXPECT(kept_run(context, NULL, x, total) == KEPT_BAD_ARGUMENT);
  EXPECT(kept_run(NULL, &sizes, x, total) == KEPT_BAD_ARGUMENT);
  sizes.batch = 1;
  EXPECT(kept_run(context, &sizes, x, total) == KEPT_BAD_SIZE && strstr(kept_last_error(), "reset"));
  sizes.batch = 2;
  EXPECT(kept_run(context, &sizes, x, total) == KEPT_OK && total[0] == 210 && total[4] == 420);
  sizes.batch = 1;
  EXPECT(kept_reset(context) == KEPT_OK && kept_reserve(context, &sizes) == KEPT_OK);
  EXPECT(kept_run(context, &sizes, x, total) == KEPT_OK && total[3] == 200);
  kept_destroy(context);
  kept_destroy(other);
  return 0;
}
