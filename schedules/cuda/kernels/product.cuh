// A block's tile of a matrix product, whose operands flow through STAGES buffers in shared memory.
// A `Core` multiplies them in registers.
#pragma once
#include <panels.cuh>

template <class W> using Left = Panel<typename W::Element, W::ROWS, W::DEPTH, W::LHS_LIES_DEEP>;
template <class W> using Right = Panel<typename W::Element, W::COLUMNS, W::DEPTH, W::RHS_LIES_DEEP>;

template <class Core, class W, class Block>
__device__ __forceinline__ void product(const W &work, Block block) {
  using Index = typename W::Index;
  using Count = decltype(work.BATCH * work.M * work.N * work.K);  // an int, if they all are
  using Element = typename W::Element;
  constexpr int STAGE = Left<W>::SIZE + Right<W>::SIZE, STEPS = W::DEPTH / Core::STEP;
  const Count TILES = (work.M + W::ROWS - 1) / W::ROWS * ((work.N + W::COLUMNS - 1) / W::COLUMNS);
  const Count SLICES = (work.K + W::DEPTH - 1) / W::DEPTH, SPAN = (SLICES + work.PARTS - 1) / work.PARTS;
  static_assert(STEPS % 2 == 0, "the two sets of fragments take turns");
  Count down, across;
  place_tile<W::ROWS, W, Count>(work, block % TILES, down, across);
  const Index top = Index(down) * W::ROWS, left = Index(across) * W::COLUMNS;
  const Index part = block / TILES % work.PARTS, batch = block / TILES / work.PARTS;
  const int slices = least<Count>(SPAN, SLICES - part * SPAN);
  Element *const stages = (Element *)shared_memory();

  const auto fetch = [&](int slice, int stage) {
    if (slice < slices) {
      const Index depth = (part * SPAN + slice) * W::DEPTH;
      fill<Left<W>, W::THREADS, W::LHS_LANES, W::LHS_READS_DEEP>(
          threadIdx.x, stages + stage * STAGE, top, Index(work.M), depth, work.K,
          [&](Index row, Index step, bool valid, Element *to) { work.lhs(batch, row, step, valid, to); });
      fill<Right<W>, W::THREADS, W::RHS_LANES, W::RHS_READS_DEEP>(
          threadIdx.x, stages + stage * STAGE + Left<W>::SIZE, left, Index(work.N), depth, work.K,
          [&](Index row, Index step, bool valid, Element *to) { work.rhs(batch, row, step, valid, to); });
    }
    commit_copies();
  };

  Core core;
  typename Core::Fragments fragments[2];
#pragma unroll 1
  for (int stage = 0; stage < W::STAGES - 1; stage++) fetch(stage, stage);
  await_copies<W::STAGES - 2>();
  __syncthreads();
  int reading = 0, writing = W::STAGES - 1;
  core.read(fragments[0], stages, 0);
#pragma unroll 1
  for (int slice = 0; slice < slices; slice++) {
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      // The next slice's first fragments are read while this one's last are multiplied.
      if (step == STEPS - 1) {
        await_copies<W::STAGES - 2>();
        __syncthreads();
        writing = reading, reading = reading == W::STAGES - 1 ? 0 : reading + 1;
      }
      core.read(fragments[(step + 1) % 2], stages + reading * STAGE, (step + 1) % STEPS * Core::STEP);
      if (step == 0) fetch(slice + W::STAGES - 1, writing);
      core.multiply(fragments[step % 2]);
    }
  }

  // Through shared memory, so that the epilogue is one short loop that stores whole rows.
  constexpr int STRIDE = W::COLUMNS + 8, LINE = W::COLUMNS / W::LANES;
  auto *const totals = (typename W::Total *)shared_memory();
  __syncthreads();
  core.template spill<STRIDE>(totals);
  __syncthreads();
#pragma unroll 2
  for (int n = threadIdx.x; n < W::ROWS * LINE; n += W::THREADS) {
    const Index row = top + n / LINE, vector = left / W::LANES + n % LINE;
    if (row < work.M && vector < work.N / W::LANES) {
      constexpr int RUN = sizeof(*totals) * W::LANES > 16 ? 16 / sizeof(*totals) : W::LANES;
      typename W::Total values[W::LANES];
#pragma unroll
      for (int first = 0; first < W::LANES; first += RUN) {
        const auto run = load<RUN>(totals + n / LINE * STRIDE + n % LINE * W::LANES + first);
#pragma unroll
        for (int lane = 0; lane < RUN; lane++) values[first + lane] = run.at[lane];
      }
      work.finish(batch, row, vector, part, values);
    }
  }
}
