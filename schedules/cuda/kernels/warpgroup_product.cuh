// A matrix product on sm_90a. Blocks stay, and take one tile after another. In each, a producer
// warpgroup fetches operands while consumers multiply HEIGHT rows each with a `Core`.
#pragma once
#include <ring.cuh>

constexpr int MOST_UNROLLED_FETCHES = 8;

template <class W> struct Tile {
  using Index = typename W::Index;
  Index batch, part, top, left, first_slice;
  int slices;
};

// The tiles of a cluster lie one below the other, and so share their right operand.
template <class W, class Visit> __device__ __forceinline__ void for_own_tiles(const W &work, Visit visit) {
  using Index = typename W::Index;
  constexpr int ROWS = W::ROWS * W::CLUSTER;
  const Index TILES = (work.M + ROWS - 1) / ROWS * ((work.N + W::COLUMNS - 1) / W::COLUMNS);
  const Index SLICES = (work.K + W::DEPTH - 1) / W::DEPTH, SPAN = (SLICES + work.PARTS - 1) / work.PARTS;
#pragma unroll 1
  for (Index n = blockIdx.x / W::CLUSTER; n < TILES * work.PARTS * work.BATCH; n += gridDim.x / W::CLUSTER) {
    Index down, across;
    place_tile<ROWS, W, Index>(work, n % TILES, down, across);
    const Index part = n / TILES % work.PARTS, top = down * ROWS + blockIdx.x % W::CLUSTER * W::ROWS;
    visit(Tile<W>{n / TILES / work.PARTS, part, top, across * W::COLUMNS, part * SPAN,
                  int(least<Index>(SPAN, SLICES - part * SPAN))});
  }
}

template <class W> using LeftPanel = Swizzled<typename W::Element, W::ROWS, W::DEPTH, W::LHS_READS_DEEP>;

template <class Core, class W, class R>
__device__ __forceinline__ void produce(const W &work, R ring, char *stages) {
  using Index = typename W::Index;
  using Element = typename W::Element;
  const unsigned thread = threadIdx.x % WARPGROUP;
  if (!W::FETCHES && thread) return;
  for_own_tiles(work, [&](const Tile<W> &tile) {
#pragma unroll 1
    for (int slice = 0; slice < tile.slices; slice++, ring.advance()) {
      Element *const left = (Element *)(stages + ring.stage * Core::STAGE_BYTES);
      Element *const right = left + LeftPanel<W>::SIZE;
      const Index depth = (tile.first_slice + slice) * W::DEPTH;
      ring.await_empty();
      if (thread == 0) {
        arrive_expecting(ring.full(), (W::LHS_MAP >= 0) * LeftPanel<W>::BYTES + Core::bulk_bytes(work, tile));
        if constexpr (W::LHS_MAP >= 0) {
          int corner[4];
          work.lhs_corner(tile.batch, corner);
          LeftPanel<W>::copy(left, work.maps + W::LHS_MAP, corner, tile.top, depth, ring.full());
        }
        Core::copy_right(work, tile, depth, right, ring.full());
      }
      // The last tile of a cluster may lie wholly past the last row.
      const Index top = work.M % (W::ROWS * W::CLUSTER) && tile.top >= work.M ? 0 : tile.top;
      if constexpr (W::LHS_MAP < 0)
        fill<LeftPanel<W>, WARPGROUP, W::LHS_LANES, W::LHS_READS_DEEP, MOST_UNROLLED_FETCHES>(
            thread, left, top, Index(work.M), depth, work.K,
            [&](Index row, Index step, bool valid, Element *to) { work.lhs(tile.batch, row, step, valid, to); });
      Core::fetch_right(work, tile, depth, right, thread);
      if (W::FETCHES) arrive_after_copies(ring.full());
    }
  });
}

// A warp's 16 rows of totals, each pair or element straight to its place.
template <class W>
__device__ __forceinline__ void store_totals(const W &work, const Tile<W> &tile, typename W::Index top,
                                             const float (&totals)[W::COLUMNS / 2]) {
  using Index = typename W::Index;
  const int lane = threadIdx.x % WARP;
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const Index row = top + lane / 4 + 8 * i;
    if (work.M % (W::ROWS * W::CLUSTER) && row >= work.M) break;
#pragma unroll
    for (int j = 0; j < W::COLUMNS / 4; j += W::LANES) {
      const Index vector = (tile.left + j / 2 * 8 + j % 2) / W::LANES + lane % 4 * 2 / W::LANES;
      float values[W::LANES];
#pragma unroll
      for (int n = 0; n < W::LANES; n++) values[n] = totals[j / 2 * 4 + 2 * i + j % 2 + n];
      if (work.N % W::COLUMNS == 0 || vector < work.N / W::LANES)
        work.finish(tile.batch, row, vector, tile.part, values);
    }
  }
}

// The same through the warp's own STRIPS of shared memory, which the engine empties meanwhile.
template <class W>
__device__ __forceinline__ void stage_totals(const W &work, const Tile<W> &tile, typename W::Index top,
                                             const float (&totals)[W::COLUMNS / 2], char *strips) {
  using Index = typename W::Index;
  using Stored = typename W::Stored;
  using Staged = Swizzled<Stored, 16, W::STRIPS * 128 / sizeof(Stored), true>;
  constexpr int WIDTH = Staged::DEPTH;
  const int lane = threadIdx.x % WARP;
#pragma unroll
  for (int first = 0; first < W::COLUMNS; first += WIDTH) {
    Vector<Stored, 2> pairs[WIDTH / 4];
#pragma unroll
    for (int n = 0; n < WIDTH / 4; n++) {
      Index row = top + lane / 4 + n % 2 * 8, pair = (tile.left + first) / 2 + n / 2 * 4 + lane % 4;
      if (work.M % (W::ROWS * W::CLUSTER)) row = least<Index>(row, work.M - 1);
      if (work.N % W::COLUMNS) pair = least<Index>(pair, work.N / 2 - 1);
      const float values[] = {totals[first / 2 + 2 * n], totals[first / 2 + 2 * n + 1]};
      work.results(tile.batch, row, pair, values, pairs[n].at);
    }
    if (lane == 0) await_stores();
    __syncwarp();
#pragma unroll
    for (int n = 0; n < WIDTH / 4; n++)
      store((Stored *)strips + Staged::at(lane / 4 + n % 2 * 8, n / 2 * 8 + lane % 4 * 2), pairs[n].at[0],
            pairs[n].at[1]);
    publish_shared();
    __syncwarp();
    if (lane == 0) {
      int corner[4];
      work.out_corner(tile.batch, tile.part, corner);
#pragma unroll
      for (int strip = 0; strip < W::STRIPS; strip++) {
        corner[0] = tile.left + first + strip * Staged::RUN, corner[1] = top;
        store_box(work.maps + W::OUT_MAP, corner, strips + strip * 16 * 128);
      }
    }
  }
}

template <class Core, class W> __device__ __forceinline__ void warpgroup_product(const W &work) {
  constexpr int WARPS = W::ROWS / W::HEIGHT * 4, STAGED_BYTES = W::STRIPS * 16 * 128;
  char *const stages = shared_memory(), *const strips = stages + W::STAGES * Core::STAGE_BYTES;
  Ring<W::STAGES, W::CLUSTER> ring{(Barrier *)(strips + WARPS * STAGED_BYTES)};
  if (threadIdx.x == 0) ring.start(1 + W::FETCHES * WARPGROUP, WARPS);
  if constexpr (W::MAPS > 0)
    if (threadIdx.x - WARP < W::MAPS) prefetch_map(work.maps + (threadIdx.x - WARP));
  sync_cluster<W::CLUSTER>();
  const int warp = own_warp();
  if (warp >= WARPS) {
    share_registers<W, false>();
    produce<Core>(work, ring, stages);
  } else {
    share_registers<W, true>();
    for_own_tiles(work, [&](const Tile<W> &tile) {
      const int first_row = warp / 4 * W::HEIGHT;
      float totals[W::HEIGHT / 64][W::COLUMNS / 2] = {};
      Core::multiply(work, tile, ring, stages, first_row, totals);
#pragma unroll
      for (int n = 0; n < W::HEIGHT / 64; n++) {
        const auto top = tile.top + first_row + 64 * n + warp % 4 * 16;
        if constexpr (W::STRIPS > 0) stage_totals(work, tile, top, totals[n], strips + warp * STAGED_BYTES);
        else store_totals(work, tile, top, totals[n]);
      }
    });
    if (W::STRIPS > 0 && threadIdx.x % WARP == 0) await_stores();
  }
  if (W::CLUSTER > 1) sync_cluster<W::CLUSTER>();  // the others may yet arrive at our barriers
}
