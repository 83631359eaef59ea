// mbarriers, which order the threads that arrive before those that await the phase.
#pragma once
#include "copies.h"

namespace sim {

struct Mbarrier {
  Stamp since;
  long count, pending, bytes, phase;
  std::vector<Stamp> arriving, released;  // up to when each thread is seen
  std::vector<unsigned> waiting;
};

inline std::map<const void *, Mbarrier> mbarriers;

inline unsigned own_rank() { return position.thread / (position.threads / position.cluster); }

// The same place in the shared memory of another block of the cluster.
inline char *in_block(void *own, unsigned rank) {
  if (rank >= position.cluster) fault(LAUNCH_FAILED, "the cluster has no block %u", rank);
  const unsigned size = position.threads / position.cluster;
  if (std::all_of(threads + rank * size, threads + (rank + 1) * size,
                  [](const Thread &thread) { return thread.state == EXITED; }))
    fault(LAUNCH_FAILED, "race: block %u of the cluster has exited", rank);
  return static_cast<char *>(own) + (long(rank) - long(own_rank())) * position.shared_stride;
}

inline void start_barrier(void *place, unsigned count) {
  if (CAPABILITY != 90) fault(LAUNCH_FAILED, "sm_%d lacks the instructions of sm_90a", CAPABILITY);
  check_operand<WRITE>("mbarrier.init", true, place, 8);
  const std::vector<Stamp> none(position.threads);
  mbarriers[place] = {now, count, count, 0, 0, none, none, {}};
}

inline Mbarrier &mbarrier_at(const void *place) {
  check_operand<READ>("mbarrier", true, place, 8);
  Mbarrier &found = mbarriers[place];
  if (found.since < launch.block_start)
    fault(LAUNCH_FAILED, "no mbarrier was started at %s", describe(place).text);
  return found;
}

// Counts arrivals and bytes, after all that the running thread has done or seen.
inline void advance(Mbarrier &barrier, long arrivals, long bytes) {
  const unsigned me = position.thread, warp = me / 32;
  Stamp *seen = barrier.arriving.data();
  for (unsigned t = 0; t < position.threads; t++) seen[t] = std::max(seen[t], acquired[me][t]);
  for (unsigned t = 32 * warp; t < std::min(32 * warp + 32, position.threads); t++)
    seen[t] = std::max(seen[t], warp_synced[warp]);
  seen[me] = tick();
  barrier.bytes += bytes;
  if ((barrier.pending -= arrivals) < 0) fault(LAUNCH_FAILED, "an mbarrier has too many arrivals");
  if (barrier.pending || barrier.bytes) return;
  barrier.phase++, barrier.pending = barrier.count, barrier.released = barrier.arriving;
  for (unsigned t : barrier.waiting) wake(t / 32, 1u << t % 32);
  barrier.waiting.clear();
}

inline void arrive(void *place, int rank, unsigned bytes) {
  advance(mbarrier_at(rank < 0 ? place : in_block(place, rank)), 1, bytes);
}

inline void await_phase(void *place, unsigned parity) {
  const unsigned me = position.thread;
  Mbarrier &barrier = mbarrier_at(place);
  while (barrier.phase % 2 == parity) {
    barrier.waiting.push_back(me);
    threads[me].state = AT_MBARRIER, threads[me].site = place;
    wait(threads[me]);
  }
  for (unsigned t = 0; t < position.threads; t++)
    acquired[me][t] = std::max(acquired[me][t], barrier.released[t]);
}

}  // namespace sim
