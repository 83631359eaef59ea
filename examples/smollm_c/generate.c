/* generate [COUNT [TEMPERATURE]]: reads a prompt's token ids, and prints those that follow. */
#define _XOPEN_SOURCE 700
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "smol.h"

enum { POSITIONS = 8192, END_OF_TURN = 2 };

static int64_t ids[POSITIONS + 1], mask[POSITIONS + 1];
static float logits[SMOL_RUN_LOGITS_SIZE];

/* The largest logit after Gumbel noise is a draw from their softmax. */
static int64_t sample(double temperature) {
  int64_t best = 0;
  for (int64_t n = 0; n < SMOL_RUN_LOGITS_SIZE; n++) {
    if (temperature > 0) logits[n] -= temperature * log(-log(drand48()));
    if (logits[n] > logits[best]) best = n;
  }
  return best;
}

int main(int argc, char **argv) {
  int count = argc > 1 ? atoi(argv[1]) : 200, status = SMOL_OK;
  double temperature = argc > 2 ? atof(argv[2]) : 0;
  smol_sizes sizes = {0};
  while (sizes.sequence_length <= POSITIONS && scanf("%" SCNd64, &ids[sizes.sequence_length]) == 1)
    sizes.sequence_length++;
  for (int n = 0; n <= POSITIONS; n++) mask[n] = 1;
  srand48(time(NULL));

  smol_context *context = smol_create(0);
  for (int n = 0; context && n < count; n++) {
    sizes.total_sequence_length = smol_length(context) + sizes.sequence_length;
    if ((status = smol_run(context, &sizes, ids, mask, logits)) != SMOL_OK) break;
    if ((ids[0] = sample(temperature)) == END_OF_TURN) break;
    sizes.sequence_length = 1;
    printf("%" PRId64 "\n", ids[0]);
    fflush(stdout);
  }
  int failed = !context || status != SMOL_OK;
  if (failed) fprintf(stderr, "%s\n", smol_last_error());
  smol_destroy(context);
  return failed;
}
