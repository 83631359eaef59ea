/* Prints the name and the bytes of each array in a golden header. */
#include <stdio.h>

#include "3 norms.h"

int main(void) {
  for (int n = 0; n < golden_3_norms_count; n++) {
    fputs(golden_3_norms_arrays[n].name, stdout);
    fwrite(golden_3_norms_arrays[n].bits, 1, golden_3_norms_arrays[n].bytes, stdout);
  }
  return 0;
}
