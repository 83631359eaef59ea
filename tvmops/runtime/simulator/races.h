// Shadow cells, which remember who touched each word and tell whether an access races with that.
#pragma once
#include <algorithm>

#include "launch.h"

namespace sim {

enum Access { READ, WRITE, UPDATE };

// An atomic update is kept as a flagged read, since updates do not race with each other.
// Of the earlier reads, the one is kept that it would take most to be ordered after.
struct Cell { Stamp write, read, earlier_read; };

inline Stamp warp_synced[MAX_THREADS / 32];
// After a __syncwarp of only some lanes: up to when a thread has seen each lane of its warp.
inline Stamp lane_synced[MAX_THREADS][32];

// Up to when a thread has seen each other one, through the mbarriers that it has awaited.
inline Stamp acquired[MAX_THREADS][MAX_THREADS];

inline void order_lanes(unsigned warp, unsigned mask, bool whole) {
  Stamp moment = tick();
  if (whole) {
    warp_synced[warp] = moment;
    return;
  }
  Stamp(*seen)[32] = lane_synced + 32 * warp;
  for (int other = 0; other < 32; other++) {
    Stamp latest = mask >> other & 1 ? moment : 0;
    for (unsigned m = mask; m; m &= m - 1) latest = std::max(latest, seen[__builtin_ctz(m)][other]);
    for (unsigned m = mask; m; m &= m - 1) seen[__builtin_ctz(m)][other] = latest;
  }
}

enum Distance { ORDERED, OTHER_LANE, OTHER_WARP, OTHER_BLOCK };

// How far the running thread is from being ordered after an access. Those before `since` are gone.
inline Distance distance(Stamp stamp, Stamp since) {
  if (stamp < launch.last_barrier)
    return stamp >= since && stamp < launch.block_start ? OTHER_BLOCK : ORDERED;
  unsigned me = position.thread, other = stamp & THREAD;
  if (stamp < acquired[me][other]) return ORDERED;
  if (other / 32 != me / 32) return OTHER_WARP;
  if (other == me || stamp < warp_synced[me / 32] || stamp < lane_synced[me][other % 32])
    return ORDERED;
  return OTHER_LANE;
}

// Records an access, or gives the stamp in the cell that it races with.
template <Access ACCESS> inline const Stamp *record(Cell &cell, Stamp since) {
  Stamp me = now | position.thread | (ACCESS == UPDATE ? ATOMIC : 0);
  if (cell.write >= since && (cell.write & IN_FLIGHT || distance(cell.write, since)))
    return &cell.write;
  Distance last = distance(cell.read, since), earlier = distance(cell.earlier_read, since);
  if (last && (ACCESS == WRITE || (cell.read ^ me) & ATOMIC)) return &cell.read;
  if (earlier && (ACCESS == WRITE || (cell.earlier_read ^ me) & ATOMIC)) return &cell.earlier_read;
  if (ACCESS == WRITE) {
    cell.write = me;
  } else {
    if (last > earlier) cell.earlier_read = cell.read;
    cell.read = me;
  }
  return nullptr;
}

inline unsigned block_of(Stamp stamp) {
  auto &starts = launch.block_starts;
  return std::upper_bound(starts.begin(), starts.end(), stamp) - starts.begin() - 1;
}

}  // namespace sim
