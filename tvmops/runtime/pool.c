/* The thread pool that all programs of a process share. An exported library has its own.
 *
 * Each thread starts on its own range of tasks, so that consecutive kernels find their data in the
 * same core's cache, and then takes what is left of the others' ranges. The caller works too and
 * never waits for a thread to wake. Tasks do not depend on who runs them, so a caller that finds
 * the pool busy runs its tasks alone and gets the same bits. For that, workers also take on the
 * caller's floating-point mode.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "affinity.h"
#include "runtime.h"

enum { MAX_THREADS = 256, SPIN_NANOSECONDS = 500000, STACK_BYTES = 8 << 20 };

static struct {
  _Alignas(64) atomic_llong next;
  int64_t end;
} ranges[MAX_THREADS];

static struct {
  tvmops_kernel kernel;
  void *const *args;
  char *scratch;
  int64_t scratch_bytes;
  int threads;
  uint64_t float_mode;
} job;

static _Alignas(64) atomic_uint epoch; /* odd while a job is open */
static _Alignas(64) atomic_int inside; /* workers that may be reading the job */
static _Alignas(64) atomic_int sleepers;
static atomic_bool busy, dismissed;
static int workers;
static pthread_t handles[MAX_THREADS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t opened = PTHREAD_COND_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;

/* Yields now and then, in case the thread that is awaited needs this core. */
static void relax(unsigned spins) {
  if (spins % 256 == 0) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

/* How this thread rounds, and whether it flushes subnormal numbers to zero. */
#if defined(__x86_64__)
enum { MODE_BITS = 0xE040 }; /* of MXCSR; the others flag and mask exceptions */

static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr() & MODE_BITS; }

static void set_float_mode(uint64_t mode) {
  __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~MODE_BITS) | (unsigned)mode);
}
#else
static uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}

static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void work(int self) {
  char *scratch = job.scratch + self * job.scratch_bytes;
  for (int n = 0; n < job.threads; n++) {
    int owner = (self + n) % job.threads;
    int64_t task;
    while ((task = atomic_fetch_add(&ranges[owner].next, 1)) < ranges[owner].end)
      job.kernel(job.args, scratch, task);
  }
}

/* Spins while the next kernel of a graph is likely to follow, then sleeps. */
static unsigned await_change(unsigned seen) {
  int64_t deadline = now() + SPIN_NANOSECONDS;
  for (unsigned spins = 1; atomic_load(&epoch) == seen; spins++) {
    relax(spins);
    if (spins % 256 == 0 && now() > deadline) {
      pthread_mutex_lock(&mutex);
      atomic_fetch_add(&sleepers, 1);
      while (atomic_load(&epoch) == seen) pthread_cond_wait(&opened, &mutex);
      atomic_fetch_sub(&sleepers, 1);
      pthread_mutex_unlock(&mutex);
    }
  }
  return atomic_load(&epoch);
}

static void *serve(void *argument) {
  int self = (int)(intptr_t)argument;
  for (unsigned seen = 0;;) {
    seen = await_change(seen);
    if (seen % 2 == 0) {
      if (atomic_load(&dismissed)) break;
      continue;
    }
    atomic_fetch_add(&inside, 1);
    if (atomic_load(&epoch) == seen && self < job.threads) {
      if (float_mode() != job.float_mode) set_float_mode(job.float_mode);
      work(self);
    }
    atomic_fetch_sub(&inside, 1);
  }
  return 0;
}

/* A forked child has none of the workers, and any lock may have been held. */
static void reset_in_child(void) {
  workers = 0;
  atomic_store(&epoch, 0);
  atomic_store(&inside, 0);
  atomic_store(&sleepers, 0);
  atomic_store(&busy, false);
  atomic_store(&dismissed, false);
  pthread_mutex_init(&mutex, 0);
  pthread_cond_init(&opened, 0);
}

static void watch_forks(void) { pthread_atfork(0, 0, reset_in_child); }

/* If the system refuses a thread, the others take its tasks. Workers leave signals to the host. */
static void hire(int count) {
  sigset_t all, before;
  pthread_attr_t attributes;
  cpu_set_t usable;
  bool known = tvmops_usable_cpus(&usable);
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  while (workers < count &&
         !pthread_create(&handles[workers], &attributes, serve, (void *)(intptr_t)(workers + 1))) {
    if (known) pthread_setaffinity_np(handles[workers], sizeof usable, &usable);
    workers++;
  }
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, 0);
}

void tvmops_dismiss(void) {
  atomic_store(&dismissed, true);
  atomic_fetch_add(&epoch, 2);
  pthread_mutex_lock(&mutex);
  pthread_cond_broadcast(&opened);
  pthread_mutex_unlock(&mutex);
  while (workers) pthread_join(handles[--workers], 0);
  atomic_store(&dismissed, false);
}

void tvmops_launch(const tvmops_context *context, tvmops_kernel kernel, void *const *args,
                   int64_t tasks) {
  int threads = (int)(tasks < context->threads ? tasks : context->threads);
  pthread_once(&once, watch_forks);
  if (threads < 2 || atomic_exchange(&busy, true)) {
    for (int64_t task = 0; task < tasks; task++) kernel(args, context->scratch, task);
    return;
  }
  if (workers < threads - 1) hire(threads - 1);
  job.kernel = kernel;
  job.args = args;
  job.scratch = context->scratch;
  job.scratch_bytes = context->scratch_bytes;
  job.threads = threads;
  job.float_mode = float_mode();
  for (int n = 0; n < threads; n++) {
    atomic_store_explicit(&ranges[n].next, tasks * n / threads, memory_order_relaxed);
    ranges[n].end = tasks * (n + 1) / threads;
  }
  atomic_fetch_add(&epoch, 1);
  if (atomic_load(&sleepers)) {
    pthread_mutex_lock(&mutex);
    pthread_cond_broadcast(&opened);
    pthread_mutex_unlock(&mutex);
  }
  work(0);
  atomic_fetch_add(&epoch, 1);
  for (unsigned spins = 1; atomic_load(&inside); spins++) relax(spins);
  atomic_store(&busy, false);
}
