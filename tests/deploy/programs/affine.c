/* Prints the target and the result of an export of 2x + [0, 1, 2, 3], or why it cannot run. */
#include <stdio.h>

#include "affine.h"

int main(void) {
  float x[4] = {1, 2, 3, 4}, y[4];
  affine_context *context = affine_create(0);
  if (!context || affine_run(context, x, y)) return printf("%s", affine_last_error()), 0;
  printf("%s %g %g %g %g", affine_target(context), y[0], y[1], y[2], y[3]);
  affine_destroy(context);
}
