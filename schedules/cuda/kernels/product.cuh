// A block's tile of a matrix product, whose operands flow through STAGES buffers in shared memory.
// A `Core` multiplies them in registers. The operands may be any expression, such as the windows
// of a convolution.
#pragma once
#include <scalars.cuh>

// One operand's SIDE x DEPTH elements. A line is padded by 16 bytes, so that the same stretch of
// eight neighbouring lines lies in different banks.
template <class T, int SIDE, int DEPTH, bool DEEP> struct Panel {
  static constexpr bool ALONG_DEPTH = DEEP;
  static constexpr int STRIDE = (DEEP ? DEPTH : SIDE) + 16 / sizeof(T);
  static constexpr int SIZE = (DEEP ? SIDE : DEPTH) * STRIDE;

  static __device__ __forceinline__ int at(int side, int depth) {
    return DEEP ? side * STRIDE + depth : depth * STRIDE + side;
  }

  // Neighbouring threads take neighbouring vectors of LANES elements, along the depth or the side.
  // Past the last row the last is repeated, and past the last depth both operands are zero.
  template <class W, int LANES, bool READS_DEEP, class Index, class Fetch>
  static __device__ __forceinline__ void fill(const W &work, T *panel, Index side0, Index sides,
                                              Index depth0, Fetch fetch) {
    constexpr int SIDE_RUN = READS_DEEP ? 1 : LANES, DEPTH_RUN = READS_DEEP ? LANES : 1;
    constexpr int LINE = (READS_DEEP ? DEPTH : SIDE) / LANES, VECTORS = SIDE * DEPTH / LANES;
#pragma unroll
    for (int first = 0; first < VECTORS; first += W::THREADS) {
      if (VECTORS % W::THREADS && first + threadIdx.x >= VECTORS) break;
      constexpr bool WHOLE_LINES = W::THREADS % LINE == 0;
      const int along = (WHOLE_LINES ? threadIdx.x : first + threadIdx.x) % LINE;
      const int line = WHOLE_LINES ? first / LINE + threadIdx.x / LINE : (first + threadIdx.x) / LINE;
      const int side = READS_DEEP ? line : along, depth = READS_DEEP ? along : line;
      Index row = side0 / SIDE_RUN + side, step = depth0 / DEPTH_RUN + depth;
      if (sides % SIDE) row = least<Index>(row, sides / SIDE_RUN - 1);
      const bool valid = work.K % DEPTH == 0 || step < work.K / DEPTH_RUN;
      fetch(row, valid ? step : 0, valid, panel + at(side * SIDE_RUN, depth * DEPTH_RUN));
    }
  }
};

template <class W> using Left = Panel<typename W::Element, W::ROWS, W::DEPTH, W::LHS_LIES_DEEP>;
template <class W> using Right = Panel<typename W::Element, W::COLUMNS, W::DEPTH, W::RHS_LIES_DEEP>;

// Neighbouring blocks go down a band of tiles before they go across, to share operands in L2.
template <class W, class Count>
__device__ __forceinline__ void place_tile(const W &work, Count number, Count &down, Count &across) {
  const Count DOWN = (work.M + W::ROWS - 1) / W::ROWS, ACROSS = (work.N + W::COLUMNS - 1) / W::COLUMNS;
  const Count BAND = DOWN < 8 ? DOWN : 8;
  const Count top = number / (BAND * ACROSS) * BAND, within = number % (BAND * ACROSS);
  const Count height = DOWN % BAND ? least(BAND, DOWN - top) : BAND;
  down = top + within % height, across = within / height;
}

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
  place_tile<W, Count>(work, block % TILES, down, across);
  const Index top = Index(down) * W::ROWS, left = Index(across) * W::COLUMNS;
  const Index part = block / TILES % work.PARTS, batch = block / TILES / work.PARTS;
  const int slices = least<Count>(SPAN, SLICES - part * SPAN);
  Element *const stages = (Element *)shared_memory();

  const auto fetch = [&](int slice, int stage) {
    if (slice < slices) {
      const Index depth = (part * SPAN + slice) * W::DEPTH;
      Left<W>::template fill<W, W::LHS_LANES, W::LHS_READS_DEEP, Index>(
          work, stages + stage * STAGE, top, work.M, depth,
          [&](Index row, Index step, bool valid, Element *to) { work.lhs(batch, row, step, valid, to); });
      Right<W>::template fill<W, W::RHS_LANES, W::RHS_READS_DEEP, Index>(
          work, stages + stage * STAGE + Left<W>::SIZE, left, work.N, depth,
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
