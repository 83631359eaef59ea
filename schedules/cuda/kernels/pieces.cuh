// A product of float32s on tensor cores, at float32's precision. Each value is three bfloat16s, and
// of their nine exact products the six are taken that matter. The right operand comes cut.
#pragma once
#include <cutting.cuh>
#include <warpgroup_product.cuh>

template <class W> struct PiecesCore {
  using Index = typename W::Index;
  using Left = LeftPanel<W>;
  static constexpr int PACK_BYTES = 4 * PACK_WORDS, STAGE_BYTES = Left::BYTES + W::COLUMNS / 8 * PACK_BYTES;
  static constexpr int COUNT = W::COLUMNS / 2;
  struct Fragments { unsigned at[3][2][4]; };  // by piece, and by the half of the slice

  static __device__ __forceinline__ int bulk_bytes(const W &work, const Tile<W> &tile) {
    const Index columns = work.N % W::COLUMNS ? least<Index>(W::COLUMNS, work.N - tile.left) : W::COLUMNS;
    return (columns + 7) / 8 * PACK_BYTES;
  }

  static __device__ __forceinline__ void copy_right(const W &work, const Tile<W> &tile, Index depth,
                                                    float *panel, Barrier *full) {
    const int share = bulk_bytes(work, tile) / W::CLUSTER, first = blockIdx.x % W::CLUSTER * share;
    const uint32 *packs;
    work.packs(tile.batch, depth / PACK_DEPTH, tile.left / 8, packs);
    copy_bulk<W::CLUSTER>((char *)panel + first, (const char *)packs + first, share, full);
  }

  static __device__ __forceinline__ void fetch_right(const W &, const Tile<W> &, Index, float *, unsigned) {}

  static __device__ __forceinline__ void read(Fragments &to, const float *panel, int row) {
    const int first = threadIdx.x % 4 * 8;
#pragma unroll
    for (int i = 0; i < 2; i++)
#pragma unroll
      for (int half = 0; half < 2; half++) {
        Vector<float, 4> run;
        if constexpr (W::LHS_READS_DEEP) run = load<4>(panel + Left::at(row + 8 * i, first + 4 * half));
#pragma unroll
        for (int n = 0; n < 4 && !W::LHS_READS_DEEP; n++)
          run.at[n] = panel[Left::at(row + 8 * i, first + 4 * half + n)];
#pragma unroll
        for (int j = 0; j < 2; j++) {
          unsigned pieces[3];
          cut_pair<bfloat>(run.at[2 * j] * MAGNIFIED, run.at[2 * j + 1] * MAGNIFIED, pieces);
#pragma unroll
          for (int piece = 0; piece < 3; piece++) to.at[piece][half][2 * j + i] = pieces[piece];
        }
      }
  }

  // Tensor cores cut their sums short. So the small products come first, and each slice's sum is
  // added to the totals by an ordinary addition. Meanwhile the next slice is cut.
  template <class R>
  static __device__ __forceinline__ void take_slice(R &ring, const char *stages, int row, bool more,
                                                    Fragments &own, Fragments &next, float (&totals)[COUNT]) {
    const uint64 right = descriptor(stages + Left::BYTES, 4 * SQUARE_WORDS, PACK_BYTES, false) +
                         ring.stage * (STAGE_BYTES >> 4);
    float sums[COUNT];
#pragma unroll
    for (int n = 0; n < 6; n++) pin(own.at[n / 2][n % 2]);
    begin_products();
#pragma unroll
    for (int order = 2; order >= 0; order--)
#pragma unroll
      for (int piece = 0; piece <= order; piece++)
#pragma unroll
        for (int half = 0; half < 2; half++)
          start_product<false>(bfloat{}, sums, own.at[piece][half],
                               right + ((order - piece) * PIECE_WORDS + 2 * half * SQUARE_WORDS) / 4,
                               order < 2 || piece || half);
    commit_products();
    const int used = ring.stage;
    ring.advance();
    if (more) {
      ring.await_full();
      read(next, (const float *)(stages + ring.stage * STAGE_BYTES), row);
#pragma unroll
      for (int n = 0; n < 6; n++) pin(next.at[n / 2][n % 2]);
      ring.hold_back();
    }
    await_products<0>();
    pin(sums);
    ring.release(used);
#pragma unroll
    for (int n = 0; n < COUNT; n++) totals[n] = fmaf(sums[n], 1 / (MAGNIFIED * MAGNIFIED), totals[n]);
  }

  // An infinity, a NaN or an overflow on the way leaves a total that is not finite. That one is
  // computed again in the ordinary way.
  static __device__ __forceinline__ void mend(const W &work, const Tile<W> &tile, int own_row,
                                              float (&totals)[COUNT]) {
    float probe = 0;
#pragma unroll
    for (int n = 0; n < COUNT; n++) probe = fmaf(totals[n], 0, probe);
    if (probe == 0) return;
    uint64 spoiled = 0;
#pragma unroll
    for (int n = 0; n < COUNT; n++) spoiled |= uint64(totals[n] * 0 != 0) << n;
#pragma unroll 1
    for (; spoiled; spoiled &= spoiled - 1) {
      const int at = __ffsll(spoiled) - 1;
      const Index row = tile.top + own_row + at / 2 % 2 * 8;
      const Index column = tile.left + at / 4 * 8 + threadIdx.x % 4 * 2 + at % 2;
      if (row >= work.M || column >= work.N) continue;
      const Index stop = least<Index>(work.K, (tile.first_slice + tile.slices) * PACK_DEPTH);
      float total = 0;
#pragma unroll 1
      for (Index depth = tile.first_slice * PACK_DEPTH; depth < stop && total == total; depth++) {
        float left;
        const uint32 *pack;
        work.lhs_value(tile.batch, row, depth, left);
        work.packs(tile.batch, depth / PACK_DEPTH, column / 8, pack);
        total = fmaf(left, from_pieces(pack, column % 8, depth % PACK_DEPTH), total);
      }
#pragma unroll
      for (int n = 0; n < COUNT; n++) totals[n] = n == at ? total : totals[n];
    }
  }

  template <class R>
  static __device__ __forceinline__ void multiply(const W &work, const Tile<W> &tile, R &ring,
                                                  const char *stages, int first_row, float (&totals)[1][COUNT]) {
    if (tile.slices <= 0) return;
    const int row = first_row + threadIdx.x / WARP % 4 * 16 + threadIdx.x % WARP / 4;
    Fragments even, odd;
    ring.await_full();
    read(even, (const float *)(stages + ring.stage * STAGE_BYTES), row);
#pragma unroll 1
    for (int left = tile.slices; left > 0; left -= 2) {
      take_slice(ring, stages, row, left > 1, even, odd, totals[0]);
      if (left > 1) take_slice(ring, stages, row, left > 2, odd, even, totals[0]);
    }
    mend(work, tile, row, totals[0]);
    __syncwarp();
  }
};

template <class W, class Block = unsigned> __device__ __forceinline__ void pieces(const W &work, Block = 0) {
  warpgroup_product<PiecesCore<W>>(work);
}
