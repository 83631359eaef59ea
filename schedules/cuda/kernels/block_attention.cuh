// Attention on any card. A block keeps its queries in shared memory. The values of a tile arrive
// while a `Core` multiplies its keys, and the next keys while it multiplies those values.
#pragma once
#include <panels.cuh>
#include <scores.cuh>

template <class W> struct Panels {
  using T = typename W::Element;
  using Left = Panel<T, W::ROWS, W::DEPTH, W::QUERIES0_READS_DEEP>;
  using Right = Panel<T, W::COLUMNS, W::DEPTH, W::KEYS0_READS_DEEP>;
  using OtherLeft = Panel<T, W::ROWS, W::DEPTH, W::QUERIES1_READS_DEEP>;
  using OtherRight = Panel<T, W::COLUMNS, W::DEPTH, W::KEYS1_READS_DEEP>;
  using Values = Panel<T, W::WIDTH, W::COLUMNS, W::VALUES_READS_DEEP>;
  T *const left = (T *)shared_memory(), *const right = left + Left::SIZE;
  T *const other_left = right + Right::SIZE, *const other_right = other_left + (W::DOTS - 1) * OtherLeft::SIZE;
  T *const values = other_right + (W::DOTS - 1) * OtherRight::SIZE, *const spare = values + Values::SIZE;
};

#define TVMOPS_FILL(Layout, panel, name, NAME, side, sides, depth, depths)                        \
  fill<typename P::Layout, W::THREADS, W::NAME##_LANES, W::NAME##_READS_DEEP>(                    \
      threadIdx.x, panels.panel, Index(side), Index(sides), Index(depth), depths,                 \
      [&](Index row, Index step, bool valid, typename P::T *to) { work.name(own.head, row, step, valid, to); })

template <class Core, class W, class Block> __device__ __forceinline__ void block_attention(const W &work, Block block) {
  using Index = typename W::Index;
  using P = Panels<W>;
  using State = Rows<W, Core>;
  const P panels;
  const Queries<W> own(work, block);
  const Core core;
  const auto fetch_keys = [&](Index left) {
    if (left >= own.stop) return;
    TVMOPS_FILL(Right, right, keys0, KEYS0, left, work.KEYS, 0, W::FEATURES0);
    if constexpr (W::DOTS > 1) TVMOPS_FILL(OtherRight, other_right, keys1, KEYS1, left, work.KEYS, 0, W::FEATURES1);
  };
  const auto await_all = [] { commit_copies(), await_copies<0>(), __syncthreads(); };
  TVMOPS_FILL(Left, left, queries0, QUERIES0, own.top, work.QUERIES, 0, W::FEATURES0);
  if constexpr (W::DOTS > 1) TVMOPS_FILL(OtherLeft, other_left, queries1, QUERIES1, own.top, work.QUERIES, 0, W::FEATURES1);
  fetch_keys(0);
  State rows(work, own, core);
  float sums[State::ROWS * State::CHANNELS] = {};
#pragma unroll 1
  for (Index left = 0; left < own.stop; left += W::COLUMNS) {
    await_all();
    if constexpr (W::KIND != STATISTIC) TVMOPS_FILL(Values, values, values, VALUES, 0, W::CHANNELS, left, work.KEYS);
    float dots[W::DOTS][State::ROWS * State::COUNT] = {};
    core.template multiply<typename P::Left, typename P::Right>(dots[0], panels.left, panels.right);
    if constexpr (W::DOTS > 1)
      core.template multiply<typename P::OtherLeft, typename P::OtherRight>(dots[1], panels.other_left, panels.other_right);
    await_all();
    fetch_keys(left + W::COLUMNS);
    rows.weigh(left, dots);
    if constexpr (W::KIND != STATISTIC) {
      rows.rescale(sums);
      core.template accumulate<State>(sums, dots[0], panels);
    }
  }
  commit_copies(), await_copies<0>();
  rows.finish(sums);
}
