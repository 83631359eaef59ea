// Runs a grid block by block. A thread runs until it waits, and only then keeps a fiber to itself.
#pragma once
#include <ucontext.h>

#include "allocations.h"

namespace sim {

struct Fiber {
  Continuation resume;
  char *stack;
  bool started;
};

struct Copy {
  char *to;
  int bytes;
  unsigned group;
  char data[16];
};

struct Store {
  void *to;
  const void *from;
  unsigned bytes;
};

enum State { RUNNABLE, AT_BARRIER, AT_WARP_OPERATION, AT_MBARRIER, EXITED };

struct Thread {
  State state;
  Fiber *fiber;  // null until the thread starts
  const void *site;
  Operation operation;
  unsigned mask, source;
  Bits value, result;
  Words words;
  Floats sums;
  unsigned groups;  // of copies, committed so far
  std::vector<Copy> copies;
  std::vector<Store> stores;
  Stamp published;  // at its last fence for the bulk copy engine and wgmma
  const Product *product;
};

constexpr size_t STACK = 640 << 10, STACK_GUARD = 64 << 10;

inline Fiber fibers[MAX_THREADS];
inline Fiber *idle[MAX_THREADS];
inline unsigned idle_count;
inline Thread threads[MAX_THREADS];
inline unsigned ready_warps, ready_lanes[MAX_THREADS / 32], waiting_lanes[MAX_THREADS / 32];
inline unsigned votes, last_votes;

inline const char *const OPERATION_NAMES[] = {
    "__shfl_sync", "__shfl_up_sync", "__shfl_down_sync", "__shfl_xor_sync", "__ballot_sync",
    "__match_any_sync", "__syncwarp", "ldmatrix", "ldmatrix.trans", "mma.f16", "mma.bf16",
    "wgmma", "wgmma.wait_group"};

inline unsigned lanes_of(unsigned warp) {
  unsigned count = position.threads - 32 * warp;
  return count >= 32 ? ~0u : (1u << count) - 1;
}

inline void wake(unsigned warp, unsigned lanes) {
  ready_lanes[warp] |= lanes;
  if (lanes) ready_warps |= 1u << warp;
}

inline void wake_all() {
  launch.last_barrier = tick();
  last_votes = votes, votes = 0;
  for (unsigned warp = 0; warp * 32 < position.threads; warp++) wake(warp, lanes_of(warp));
}

inline void start_block() {
  for (unsigned t = 0; t < position.threads; t++) {
    threads[t].state = RUNNABLE, threads[t].fiber = nullptr, threads[t].groups = 0;
    threads[t].copies.clear(), threads[t].stores.clear();
  }
  memset(shared.start, POISON, shared.size);
  wake_all();
  launch.block_starts.push_back(shared.since = launch.block_start = now);
}

// The first named lane that is not at the same operation as this thread, or -1.
inline int missing_lane(unsigned index) {
  const Thread &thread = threads[index], *warp = threads + index / 32 * 32;
  for (unsigned m = thread.mask; m; m &= m - 1) {
    const Thread &other = warp[__builtin_ctz(m)];
    if (other.state != AT_WARP_OPERATION || other.operation != thread.operation ||
        other.mask != thread.mask || other.site != thread.site)
      return __builtin_ctz(m);
  }
  return -1;
}

inline const char *whereabouts(const Thread &thread) {
  return thread.state == EXITED       ? "has exited"
         : thread.state == AT_BARRIER ? "waits at a different __syncthreads"
                                      : "waits at a different warp operation, or with another mask";
}

// No thread can run. So all have exited, or all wait at one barrier, or it is a fault.
[[gnu::noinline]] inline void settle() {
  for (position.thread = 0; position.thread < position.threads; position.thread++)
    if (threads[position.thread].state == AT_MBARRIER)
      fault(LAUNCH_FAILED, "deadlock: the phase never ends of the mbarrier at %s",
            describe(threads[position.thread].site).text);
  for (unsigned t = 0; t < position.threads; t++) {
    if (threads[t].state != AT_WARP_OPERATION) continue;
    int lane = missing_lane(position.thread = t);
    fault(LAUNCH_FAILED, "divergent warp operation: %s names lane %d in mask 0x%08x, which %s",
          OPERATION_NAMES[threads[t].operation], lane, threads[t].mask,
          whereabouts(threads[t / 32 * 32 + lane]));
  }
  unsigned first = 0;
  while (first < position.threads && threads[first].state == EXITED) first++;
  if (first == position.threads) {
    if (++position.block == position.blocks) return;
    return start_block();
  }
  position.thread = first;
  for (unsigned t = 0; t < position.threads; t++)
    if (threads[t].state != AT_BARRIER || threads[t].site != threads[first].site)
      fault(LAUNCH_FAILED, "divergent barrier: this thread waits at __syncthreads, and thread %u %s",
            t, whereabouts(threads[t]));
  wake_all();
}

// Makes the lowest thread that can run the current one. Null when the grid is done.
inline Thread *next_thread() {
  if (!ready_warps) settle();
  if (!ready_warps) return nullptr;
  unsigned warp = __builtin_ctz(ready_warps), &lanes = ready_lanes[warp];
  position.thread = 32 * warp + __builtin_ctz(lanes);
  if (!(lanes &= lanes - 1)) ready_warps &= ready_warps - 1;
  threads[position.thread].state = RUNNABLE;
  return &threads[position.thread];
}

inline void work();

[[gnu::noipa, noreturn]] inline void start_fiber(Fiber &fiber) {
  static ucontext_t context;
  getcontext(&context);
  // Stacks whose tops were aligned alike would all fall in the same sets of the cache.
  context.uc_stack.ss_sp = fiber.stack;
  context.uc_stack.ss_size = STACK - (&fiber - fibers) % 128 * 320;
  context.uc_link = nullptr;
  makecontext(&context, work, 0);
  fiber.started = true;
  setcontext(&context);
  __builtin_trap();
}

// Suspends into `from`, and goes on with a thread, or with the host if there is none.
[[gnu::noipa]] inline void switch_to(Continuation from, Thread *thread) {
  if (__builtin_setjmp(from)) return;
  if (!thread) jump(launch.host);
  if (!thread->fiber) thread->fiber = idle[--idle_count];
  Fiber &fiber = *thread->fiber;
  if (!fiber.stack) {
    char *pages = reserve(STACK_GUARD + STACK);
    if (!pages) fault(OUT_OF_MEMORY, "no memory is left for a thread's stack");
    mprotect(pages, STACK_GUARD, PROT_NONE);
    fiber.stack = pages + STACK_GUARD;
  }
  launch.stack = fiber.stack, launch.stack_end = fiber.stack + STACK;
  if (fiber.started) jump(fiber.resume);
  start_fiber(fiber);
}

// A fiber's life: it runs one thread after another, for as long as none has to wait.
inline void work() {
  Fiber *self = threads[position.thread].fiber;
  for (;;) {
    launch.kernel->run(launch.arguments);
    if (!threads[position.thread].stores.empty())
      fault(LAUNCH_FAILED, "missing await: a thread exits while a bulk store reads shared memory");
    threads[position.thread].state = EXITED;
    Thread *next = next_thread();
    if (next && !next->fiber) {
      next->fiber = self;
    } else {
      idle[idle_count++] = self;
      switch_to(self->resume, next);
    }
  }
}

inline void wait(Thread &thread) {
  Thread *next = next_thread();
  if (next != &thread) switch_to(thread.fiber->resume, next);
}

inline int barrier(int vote, const void *site) {
  Thread &thread = threads[position.thread];
  thread.state = AT_BARRIER, thread.site = site;
  votes += vote != 0;
  wait(thread);
  return last_votes;
}

inline void run_grid() {
  // The first launch, or one after a fault, which left its fibers in the middle of a kernel.
  if (idle_count != MAX_THREADS || launch.result) {
    for (idle_count = 0; idle_count < MAX_THREADS; idle_count++)
      (idle[idle_count] = &fibers[MAX_THREADS - 1 - idle_count])->started = false;
    ready_warps = 0;
    memset(ready_lanes, 0, sizeof ready_lanes);
    memset(waiting_lanes, 0, sizeof waiting_lanes);
  }
  launch.result = SUCCESS;
  launch.block_starts.clear();
  Stamp start = tick();
  for (Region &region : globals) region.since = start;
  start_block();
  switch_to(launch.host, next_thread());
}

}  // namespace sim
