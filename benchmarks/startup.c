/* Runs an export named `model` on arrays from files, and prints the seconds of each later run.
 *
 *   startup THREADS RUNS FILE...
 *
 * The files are the inputs and then the outputs, which are overwritten. The first line that it
 * prints tells that the first result is there.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "model.h"

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
  void *arrays[argc];
  for (int n = 3; n < argc; n++) {
    int file = open(argv[n], O_RDWR);
    arrays[n - 3] = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (arrays[n - 3] == MAP_FAILED) return perror(argv[n]), 1;
  }
  model_context *context = model_create(atoi(argv[1]));
  if (!context || model_call(context, 0, arrays, NULL)) return fputs(model_last_error(), stderr), 1;
  puts("ready");
  fflush(stdout);
  for (int runs = atoi(argv[2]); runs > 0; runs--) {
    double start = now();
    model_call(context, 0, arrays, NULL);
    printf("%.9f\n", now() - start);
  }
  model_destroy(context);
}
