/* Speaks a sentence, and writes its samples to standard output as floats, 22,050 a second.
 *
 *   speak PHONEME_ID...
 *
 * The model decides how long the sound is. `range_size` counts its frames: the room that there is
 * before a run, and those that were spoken after it.
 */
#include <stdio.h>
#include <stdlib.h>

#include "piper.h"

enum { FRAMES_A_PHONEME = 4 }; /* a first guess */

int main(int argc, char **argv) {
  int64_t ids[argc], count = argc - 1, shape[4];
  for (int n = 0; n < count; n++) ids[n] = atoll(argv[n + 1]);

  piper_sizes sizes = {.phonemes = count, .range_size = FRAMES_A_PHONEME * count};
  piper_context *context = piper_create(0);
  float *samples = NULL;
  int status = context ? PIPER_NEEDS_ROOM : piper_last_status();
  while (status == PIPER_NEEDS_ROOM && !(status = piper_run_shapes(&sizes, shape))) {
    free(samples);
    samples = malloc(shape[3] * sizeof *samples);
    status = piper_run(context, &sizes, ids, &count, samples);
  }
  if (status || piper_run_shapes(&sizes, shape)) {
    fprintf(stderr, "%s\n", piper_last_error());
    return 1;
  }
  fwrite(samples, sizeof *samples, shape[3], stdout);
  free(samples);
  piper_destroy(context);
  return 0;
}
