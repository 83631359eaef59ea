/* What code from TVM's own schedules expects of a runtime: parallel loops and temporaries. */
#include <stdio.h>
#include <stdlib.h>

#include "host.h"

typedef struct {
  void *barrier;
  int32_t tasks;
} group;

typedef int (*loop_body)(int task, group *, void *closure);

typedef struct {
  loop_body body;
  void *closure;
  group all;
} loop;

_Thread_local const tvmops_context *tvmops_current;

static void run_task(void *const *args, void *scratch, int64_t task) {
  (void)scratch;
  loop *job = args[0];
  job->body((int)task, &job->all, job->closure);
}

/* The pool's own threads have no context, so a nested loop runs where it is. */
static int launch(loop_body body, void *closure, int wanted) {
  (void)wanted;
  const tvmops_context *context = tvmops_current;
  loop job = {body, closure, {0, context ? (int32_t)context->threads : 1}};
  void *const args[] = {&job};
  if (context) context->launch(context, run_task, args, job.all.tasks);
  else run_task(args, 0, 0);
  return 0;
}

/* A kernel cannot report a failure, and to go on would leave its output unwritten. */
static void *acquire(int device_type, int device, uint64_t bytes, int code, int bits) {
  (void)device_type, (void)device, (void)code, (void)bits;
  void *memory = aligned_alloc(64, bytes / 64 * 64 + 64);
  if (!memory) {
    fputs("tvmops: out of memory inside a kernel\n", stderr);
    abort();
  }
  return memory;
}

static int release(int device_type, int device, void *memory) {
  (void)device_type, (void)device;
  free(memory);
  return 0;
}

void *__TVMBackendParallelLaunch = launch;
void *__TVMBackendAllocWorkspace = acquire;
void *__TVMBackendFreeWorkspace = release;
