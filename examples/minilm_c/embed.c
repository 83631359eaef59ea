/* Reads lines of token ids, and answers each with its sentence embedding: 384 numbers of length 1.
 *
 * A line that the model refuses gets the library's message on standard error, and an empty answer.
 */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "minilm.h"

enum { MOST_TOKENS = 512, WIDTH = 384 };

static int64_t ids[MOST_TOKENS], mask[MOST_TOKENS], segments[MOST_TOKENS];
static float states[MOST_TOKENS][WIDTH];

/* It counts them all, so that the library can say if they are too many. */
static int64_t read_ids(const char *text) {
  for (int64_t count = 0;; count++) {
    char *end;
    int64_t id = strtoll(text, &end, 10);
    if (end == text) return count;
    if (count < MOST_TOKENS) ids[count] = id, mask[count] = 1;
    text = end;
  }
}

static void print_embedding(int64_t tokens) {
  double sums[WIDTH] = {0}, squares = 0;
  for (int64_t token = 0; token < tokens; token++)
    for (int n = 0; n < WIDTH; n++) sums[n] += states[token][n];
  for (int n = 0; n < WIDTH; n++) squares += sums[n] * sums[n];
  for (int n = 0; n < WIDTH; n++) printf(n ? " %.7g" : "%.7g", sums[n] / sqrt(squares));
}

int main(void) {
  minilm_sizes sizes = {.sequence_length = MOST_TOKENS};
  minilm_context *context = minilm_create(0);
  if (!context || minilm_reserve(context, &sizes) != MINILM_OK) {
    fprintf(stderr, "%s\n", minilm_last_error());
    return 1;
  }

  char *line = NULL;
  for (size_t room = 0; getline(&line, &room, stdin) > 0; puts(""), fflush(stdout)) {
    sizes.sequence_length = read_ids(line);
    if (minilm_run(context, &sizes, ids, mask, segments, &states[0][0]) == MINILM_OK)
      print_embedding(sizes.sequence_length);
    else
      fprintf(stderr, "%s\n", minilm_last_error());
  }
  free(line);
  minilm_destroy(context);
  return 0;
}
