// A scatter without atomics. Each output has one owner, which folds its updates in their order.
//
// The outputs are SLABS of PLACES times COLUMNS, and updates choose the place. MEMBERS threads own
// a band of the places, a column each. A warp of them looks at 32 updates at once.
#pragma once
#include <scalars.cuh>

template <class W, class Block = unsigned>
__device__ __forceinline__ void scatter(const W &work, Block block = blockIdx.x) {
  using Index = typename W::Index;
  constexpr int MEMBERS = W::MEMBERS;
  const Index STRIPS = (work.COLUMNS + MEMBERS - 1) / MEMBERS;
  const Index BAND = (work.PLACES + W::BANDS - 1) / W::BANDS;
  const Index owner = Index(block) * (W::THREADS / MEMBERS) + threadIdx.x / MEMBERS;
  if (owner >= work.OWNERS) return;
  const int member = threadIdx.x % MEMBERS;
  const Index column = owner % STRIPS * MEMBERS + member, slab = owner / STRIPS % work.SLABS;
  const Index first = owner / STRIPS / work.SLABS * BAND, stop = least<Index>(first + BAND, work.PLACES);
  const bool owns = column < work.COLUMNS;

  for (Index place = first; owns && place < stop; place++) work.clear(slab, place, column);
  auto take = [&](Index start, Index end) {
    Index place = -1;
    if (start + member < end) work.aim(slab, start + member, place);
    const bool mine = place >= first && place < stop;
    if constexpr (MEMBERS == 1) {
      if (mine) work.update(slab, place, column, start);
    } else {
      for (unsigned hits = __ballot_sync(ALL_LANES, mine); hits; hits &= hits - 1) {
        const int finder = __ffs(hits) - 1;
        const Index found = __shfl_sync(ALL_LANES, place, finder);
        if (owns) work.update(slab, found, column, start + finder);
      }
    }
  };
  if constexpr (W::RAGGED) {
    for (Index span = 0, start, end; span < work.SPANS; span++)
      for (work.range(slab, span, start, end); start < end; start += MEMBERS) take(start, end);
  } else {
    for (Index start = 0; start < work.STEPS; start += MEMBERS) take(start, work.STEPS);
  }
}
