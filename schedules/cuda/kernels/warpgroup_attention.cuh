// Attention in 16 bits on sm_90a. A producer fills three rings, of queries, keys and values. Each
// consumer warpgroup has 64 rows, and weighs one tile while its last weights meet their values.
#pragma once
#include <ring.cuh>
#include <scores.cuh>

template <class W> struct AttentionRings {
  using T = typename W::Element;
  using Index = typename W::Index;
  static constexpr int DEPTH = (W::DEPTH + 63) / 64 * 64, WARPS = W::ROWS / 16;
  using Left = Swizzled<T, W::ROWS, DEPTH, W::QUERIES0_READS_DEEP>;
  using OtherLeft = Swizzled<T, W::ROWS, DEPTH, W::QUERIES1_READS_DEEP>;
  using Right = Swizzled<T, W::COLUMNS, DEPTH, W::KEYS0_READS_DEEP>;
  using OtherRight = Swizzled<T, W::COLUMNS, DEPTH, W::KEYS1_READS_DEEP>;
  using Values = Swizzled<T, W::WIDTH, W::COLUMNS, W::VALUES_READS_DEEP>;
  using State = Rows<W, MatrixLayout<16>>;
  using Pieces = unsigned[W::COLUMNS / 16][W::PIECES][4];
  static constexpr int LEFT = W::DOTS * Left::SIZE, RIGHT = W::DOTS * Right::SIZE;

  const W &work;
  T *const lefts = (T *)shared_memory(), *const rights = lefts + W::QUERY_STAGES * LEFT;
  T *const all_values = rights + W::STAGES * RIGHT;
  Ring<W::QUERY_STAGES> queries{(Barrier *)(all_values + W::STAGES * Values::SIZE)};
  Ring<W::STAGES> keys{queries.barriers + 2 * W::QUERY_STAGES}, values{keys.barriers + 2 * W::STAGES};

  template <class Visit> __device__ __forceinline__ void for_own_queries(Visit visit) {
    const Index all = (work.QUERIES + W::ROWS - 1) / W::ROWS * work.HEADS;
    // To and fro, so that a block which took a long row of tiles next takes a short one.
#pragma unroll 1
    for (Index first = 0, turn = 0; first < all; first += gridDim.x, turn ^= W::SKIPS)
      if (const Index n = first + (turn ? gridDim.x - 1 - blockIdx.x : blockIdx.x); n < all)
        visit(Queries<W>(work, n));
  }

#define TVMOPS_COPY(Layout, panel, name, NAME, ring, side, depth) \
  work.name##_corner(own.head, corner), Layout::copy(panel, work.maps + W::NAME##_MAP, corner, side, depth, ring.full())

  __device__ __forceinline__ void produce(const Queries<W> &own) {
    int corner[4];
    if (own.stop <= 0) return;
    T *const left = lefts + queries.stage * LEFT;
    queries.await_empty();
    arrive_expecting(queries.full(), LEFT * sizeof(T));
    TVMOPS_COPY(Left, left, queries0, QUERIES0, queries, own.top, 0);
    if constexpr (W::DOTS > 1) TVMOPS_COPY(OtherLeft, left + Left::SIZE, queries1, QUERIES1, queries, own.top, 0);
    queries.advance();
#pragma unroll 1
    for (Index first = 0; first < own.stop + W::COLUMNS; first += W::COLUMNS) {
      if (first < own.stop) {
        T *const right = rights + keys.stage * RIGHT;
        keys.await_empty();
        arrive_expecting(keys.full(), RIGHT * sizeof(T));
        TVMOPS_COPY(Right, right, keys0, KEYS0, keys, first, 0);
        if constexpr (W::DOTS > 1) TVMOPS_COPY(OtherRight, right + Right::SIZE, keys1, KEYS1, keys, first, 0);
        keys.advance();
      }
      if constexpr (W::KIND != STATISTIC) {
        if (!first) continue;  // the values are needed one tile later than the keys
        values.await_empty();
        arrive_expecting(values.full(), Values::BYTES);
        TVMOPS_COPY(Values, all_values + values.stage * Values::SIZE, values, VALUES, values, 0, first - W::COLUMNS);
        values.advance();
      }
    }
  }

  template <class A, class B>
  static __device__ __forceinline__ void start_dots(float (&dots)[W::COLUMNS / 2], const T *a, const T *b, int top) {
    const uint64 left = A::describe(a) + A::skip(top, 0), right = B::describe(b);
#pragma unroll
    for (int depth = 0; depth < W::DEPTH; depth += 16)
      start_product<A::TURNED, B::TURNED>(T{}, dots, left + A::skip(0, depth), right + B::skip(0, depth), depth);
  }

  __device__ __forceinline__ void start_keys(float (&dots)[W::DOTS][W::COLUMNS / 2], int top) {
    const T *left = lefts + queries.stage * LEFT, *right = rights + keys.stage * RIGHT;
    keys.await_full();
    begin_products();
    start_dots<Left, Right>(dots[0], left, right, top);
    if constexpr (W::DOTS > 1) start_dots<OtherLeft, OtherRight>(dots[1], left + Left::SIZE, right + Right::SIZE, top);
    commit_products();
  }

  template <int PENDING> __device__ __forceinline__ void end_keys(float (&dots)[W::DOTS][W::COLUMNS / 2], bool last) {
    await_products<PENDING>();
#pragma unroll
    for (int n = 0; n < W::DOTS; n++) pin(dots[n]);
    keys.release(keys.stage), keys.advance();
    if (last) queries.release(queries.stage), queries.advance();
  }

  __device__ __forceinline__ void start_values(float (&sums)[W::WIDTH / 2], Pieces &pieces) {
    const uint64 right = Values::describe(all_values + values.stage * Values::SIZE);
    values.await_full();
    pin(sums);
#pragma unroll
    for (int n = 0; n < W::COLUMNS / 16 * W::PIECES; n++) pin(pieces[n / W::PIECES][n % W::PIECES]);
    begin_products();
#pragma unroll
    for (int n = 0; n < W::COLUMNS / 16 * W::PIECES; n++)
      start_product<Values::TURNED>(T{}, sums, pieces[n / W::PIECES][n % W::PIECES],
                                    right + Values::skip(0, n / W::PIECES * 16), true);
    commit_products();
  }

  __device__ __forceinline__ void end_values(float (&sums)[W::WIDTH / 2]) {
    await_products<0>();
    pin(sums);
    values.release(values.stage), values.advance();
  }

  __device__ __forceinline__ void consume(const Queries<W> &own, int warp) {
    constexpr bool SUMS = W::KIND != STATISTIC;
    State rows(work, own, {16 * warp});
    float sums[W::WIDTH / 2] = {}, dots[W::DOTS][W::COLUMNS / 2];
    Pieces pieces;
    const auto cut = [&] {
#pragma unroll
      for (int n = 0; n < W::COLUMNS / 16; n++) State::cut(dots[0] + 8 * n, pieces[n]);
    };
    if (own.stop > 0) {
      queries.await_full();
      start_keys(dots, warp / 4 * 64);
      end_keys<0>(dots, W::COLUMNS >= own.stop);
      rows.weigh(0, dots);
      if constexpr (SUMS) cut();
#pragma unroll 1
      for (Index left = W::COLUMNS; left < own.stop; left += W::COLUMNS) {
        start_keys(dots, warp / 4 * 64);
        if constexpr (SUMS) start_values(sums, pieces);
        end_keys<SUMS>(dots, left + W::COLUMNS >= own.stop);
        rows.weigh(left, dots);
        if constexpr (SUMS) pin(dots[0]), values.hold_back(), end_values(sums), rows.rescale(sums), cut();
      }
      if constexpr (SUMS) start_values(sums, pieces), end_values(sums);
    }
    rows.finish(sums);
  }
};

template <class W, class Block = unsigned> __device__ __forceinline__ void warpgroup_attention(const W &work, Block = 0) {
  using Rings = AttentionRings<W>;
  Rings rings{work};
  if (threadIdx.x == 0)
    rings.queries.start(1, Rings::WARPS), rings.keys.start(1, Rings::WARPS), rings.values.start(1, Rings::WARPS);
  if (threadIdx.x - WARP < W::MAPS) prefetch_map(work.maps + (threadIdx.x - WARP));
  sync_cluster<1>();
  const int warp = own_warp();
  if (warp >= Rings::WARPS) {
    share_registers<W, false>();
    if (threadIdx.x % WARPGROUP == 0) rings.for_own_queries([&](const Queries<W> &own) { rings.produce(own); });
  } else {
    share_registers<W, true>();
    rings.for_own_queries([&](const Queries<W> &own) { rings.consume(own, warp); });
  }
}
