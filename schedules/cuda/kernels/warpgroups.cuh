// A product of 16-bit floats, which wgmma reads from shared memory where they land.
#pragma once
#include <warpgroup_product.cuh>

template <class W> struct HalfCore {
  using T = typename W::Element;
  using Index = typename W::Index;
  using Left = LeftPanel<W>;
  using Right = Swizzled<T, W::COLUMNS, W::DEPTH, W::RHS_READS_DEEP>;
  static constexpr int STAGE_BYTES = Left::BYTES + Right::BYTES;

  static __device__ __forceinline__ int bulk_bytes(const W &, const Tile<W> &) {
    return W::RHS_MAP >= 0 ? Right::BYTES : 0;
  }

  static __device__ __forceinline__ void copy_right(const W &work, const Tile<W> &tile, Index depth,
                                                    T *panel, Barrier *full) {
    if constexpr (W::RHS_MAP >= 0) {
      int corner[4];
      work.rhs_corner(tile.batch, corner);
      Right::template copy<W::CLUSTER>(panel, work.maps + W::RHS_MAP, corner, tile.left, depth, full);
    }
  }

  static __device__ __forceinline__ void fetch_right(const W &work, const Tile<W> &tile, Index depth,
                                                     T *panel, unsigned thread) {
    if constexpr (W::RHS_MAP < 0)
      fill<Right, WARPGROUP, W::RHS_LANES, W::RHS_READS_DEEP, 2 * MOST_UNROLLED_FETCHES>(
          thread, panel, tile.left, Index(work.N), depth, work.K,
          [&](Index row, Index step, bool valid, T *to) { work.rhs(tile.batch, row, step, valid, to); });
  }

  // A slice's products are started before the last one's are awaited.
  template <class R>
  static __device__ __forceinline__ void multiply(const W &, const Tile<W> &tile, R &ring, const char *stages,
                                                  int first_row, float (&totals)[W::HEIGHT / 64][W::COLUMNS / 2]) {
    const uint64 first_left = Left::describe((const T *)stages) + Left::skip(first_row, 0);
    const uint64 first_right = Right::describe((const T *)stages + Left::SIZE);
    int previous = -1;
#pragma unroll
    for (int n = 0; n < W::HEIGHT / 64; n++) pin(totals[n]);
#pragma unroll 1
    for (int slice = 0; slice < tile.slices; slice++, ring.advance()) {
      const unsigned here = ring.stage * (STAGE_BYTES >> 4);
      ring.await_full();
      if (W::FETCHES) publish_shared();
      begin_products();
#pragma unroll
      for (int depth = 0; depth < W::DEPTH; depth += 16)
#pragma unroll
        for (int n = 0; n < W::HEIGHT / 64; n++)
          start_product<Left::TURNED, Right::TURNED>(T{}, totals[n], first_left + here + Left::skip(64 * n, depth),
                                                     first_right + here + Right::skip(0, depth), true);
      commit_products();
      await_products<1>();
      if (previous >= 0) ring.release(previous);
      previous = ring.stage;
    }
    await_products<0>();
#pragma unroll
    for (int n = 0; n < W::HEIGHT / 64; n++) pin(totals[n]);
    if (previous >= 0) ring.release(previous);
  }
};

template <class W, class Block = unsigned> __device__ __forceinline__ void warpgroups(const W &work, Block = 0) {
  warpgroup_product<HalfCore<W>>(work);
}
