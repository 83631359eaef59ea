/* Wears out an export named `model`, whose entries `run` and `pick` are those of test_runtime.py. */
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { CONTEXTS = 4, RUNS = 10000, CYCLES = 1000 };

static float x[MODEL_RUN_X_SIZE], expected[MODEL_RUN_OUTPUT_SIZE];

static void run(model_context *context) {
  /* One float past what malloc aligns, and ending where the block does. */
  float *y = malloc(sizeof expected + sizeof *y);
  assert(model_run(context, x, y + 1) == MODEL_OK);
  assert(!memcmp(y + 1, expected, sizeof expected));
  free(y);
}

static void *work(void *unused) {
  model_context *context = model_create(3);
  for (int n = 0; n < RUNS / CONTEXTS; n++) run(context);
  int64_t index = 1 << 20;
  float row[MODEL_PICK_OUTPUT_SIZE];
  assert(model_pick(context, &index, row) == MODEL_BAD_INDEX);
  assert(strstr(model_last_error(), "1048576"));
  model_destroy(context);
  for (int n = 0; n < CYCLES / CONTEXTS; n++) {
    run(context = model_create(2));
    model_destroy(context);
  }
  return unused;
}

int main(void) {
  for (int n = 0; n < MODEL_RUN_X_SIZE; n++) x[n] = n % 13 / 13.0f;
  model_context *context = model_create(1);
  assert(model_run(context, x, expected) == MODEL_OK);
  model_destroy(context);
  pthread_t threads[CONTEXTS];
  for (int n = 0; n < CONTEXTS; n++) pthread_create(&threads[n], NULL, work, NULL);
  for (int n = 0; n < CONTEXTS; n++) pthread_join(threads[n], NULL);
  for (int n = 0; n < CYCLES; n++) {
    run(context = model_create(2));
    model_destroy(context);
  }
}
