// What every kernel of attention does between its products: a thread turns a tile's dot products
// into weights or a statistic, for the rows that it shares with some other lanes of its warp.
#pragma once
#include <cutting.cuh>
#include <groups.cuh>

enum Kind { SOFTMAX, WEIGHTS, STATISTIC };

// Where a thread keeps value j of its row i, with COUNT for each row. It is the order of `mma`.
template <int COUNT> __device__ __forceinline__ constexpr int held(int i, int j) {
  return i / 2 * 2 * COUNT + j / 2 * 4 + i % 2 * 2 + j % 2;
}

// Where a thread's values lie when tensor cores hold them, from a warp's row `top`.
template <int HEIGHT> struct MatrixLayout {
  static constexpr int ROWS = HEIGHT / 8, MEMBERS = 4;
  int top;
  __device__ __forceinline__ int row(int i) const { return top + 8 * i + threadIdx.x % WARP / 4; }
  __device__ __forceinline__ int key(int j) const { return j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2; }
  __device__ __forceinline__ int channel(int j) const { return key(j); }
};

// A block's queries. It takes the keys before `stop`, and none before `edge` is hidden or missing.
template <class W> struct Queries {
  using Index = typename W::Index;
  Index head, top, edge, stop;

  // With a causal mask, the longest come first.
  __device__ __forceinline__ Queries(const W &work, Index number) {
    const Index blocks = (work.QUERIES + W::ROWS - 1) / W::ROWS;
    head = W::SKIPS ? number % work.HEADS : number / blocks;
    top = (W::SKIPS ? blocks - 1 - number / work.HEADS : number % blocks) * W::ROWS;
    edge = stop = work.KEYS;
    if constexpr (W::CAUSAL) work.reach(head, top, least<Index>(top + W::ROWS, work.QUERIES) - 1, edge, stop);
  }
};

template <class W, class Layout> struct Rows {
  using Index = typename W::Index;
  static constexpr int ROWS = Layout::ROWS, COUNT = W::COLUMNS / Layout::MEMBERS;
  static constexpr int CHANNELS = W::WIDTH / Layout::MEMBERS;
  // float16 has few exponents, so its pieces take weights that are scaled to the top of its range.
  static constexpr bool SCALES = W::PIECES == 2;
  const W &work;
  const Queries<W> own;
  const Layout layout;
  float peaks[ROWS], totals[ROWS], factors[ROWS];

  __device__ __forceinline__ Rows(const W &work, const Queries<W> &own, const Layout &layout)
      : work(work), own(own), layout(layout) {
#pragma unroll
    for (int i = 0; i < ROWS; i++) peaks[i] = W::KIND == SOFTMAX ? lowest() : 0, totals[i] = start();
  }

  static __device__ __forceinline__ float lowest() { return bits_as<float>(0xff800000u); }
  static __device__ __forceinline__ float start() { return W::ADDS ? 0 : lowest(); }

  static __device__ __forceinline__ float exponential(float x, float exponent = 0) {
    if (sizeof(typename W::Element) == 4) return expf(x);
    return power_of_two(fmaf(x, 1.44269504f, exponent));
  }

  template <class Combine> static __device__ __forceinline__ float across_row(float value, Combine combine) {
    return across_group<Layout::MEMBERS, WARP>(value, 0, combine);
  }

  template <bool EDGE> __device__ __forceinline__ void evaluate(Index left, float (&dots)[W::DOTS][ROWS * COUNT]) {
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      Index query = own.top + layout.row(i);
      if (work.QUERIES % W::ROWS) query = least<Index>(query, work.QUERIES - 1);
#pragma unroll
      for (int j = 0; j < COUNT; j++) {
        const Index key = left + layout.key(j);
        const bool missing = EDGE && work.KEYS % W::COLUMNS && key >= work.KEYS;
        const float given[] = {dots[0][held<COUNT>(i, j)], dots[W::DOTS - 1][held<COUNT>(i, j)]};
        float &score = dots[0][held<COUNT>(i, j)];
        if constexpr (EDGE || !W::CAUSAL) work.score(own.head, query, W::LOADS_BY_KEY && missing ? 0 : key, given, score);
        else work.open_score(own.head, query, key, given, score);
        if (missing) score = W::KIND == SOFTMAX ? lowest() : start();
      }
    }
  }

  // Leaves the weights in `dots[0]`. The sums so far are then due to be multiplied by `factors`.
  __device__ __forceinline__ void weigh(Index left, float (&dots)[W::DOTS][ROWS * COUNT]) {
    if ((W::CAUSAL || work.KEYS % W::COLUMNS) && left + W::COLUMNS > own.edge) evaluate<true>(left, dots);
    else evaluate<false>(left, dots);
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      const auto score = [&](int j) -> float & { return dots[0][held<COUNT>(i, j)]; };
      if constexpr (W::KIND == STATISTIC) {
        float part = score(0);
#pragma unroll
        for (int j = 1; j < COUNT; j++) work.combine(part, score(j));
        work.combine(totals[i], part);
      } else if constexpr (W::KIND == SOFTMAX || SCALES) {
        // The peak passes over a NaN, which still spoils its own weight.
        float peak = peaks[i];
#pragma unroll
        for (int j = 0; j < COUNT; j++) peak = fmaxf(peak, W::KIND == SOFTMAX ? score(j) : fabsf(score(j)));
        peak = across_row(peak, [](float &a, float b) { a = fmaxf(a, b); });
        if constexpr (W::KIND == SOFTMAX) {
          const float shift = peak == lowest() ? 0 : peak;
          float part = 0;
#pragma unroll
          for (int j = 0; j < COUNT; j++) part += score(j) = exponential(score(j) - shift, SCALES ? 15 : 0);
          factors[i] = exponential(peaks[i] - shift);
          totals[i] = fmaf(totals[i], factors[i], part);
          if constexpr (W::CLEANS) {  // only the total remembers a NaN
            factors[i] = fmaxf(factors[i], 0);
#pragma unroll
            for (int j = 0; j < COUNT; j++) score(j) = fmaxf(score(j), 0);
          }
        } else {
#pragma unroll
          for (int j = 0; j < COUNT; j++) score(j) *= scale(peak);
          factors[i] = scale(peak) * unscale(peaks[i]);
        }
        peaks[i] = peak;
      }
    }
  }

  // The power of two that takes a peak to between 2^14 and 2^15, or as near as it can, and its inverse.
  static __device__ __forceinline__ unsigned exponent(float peak) {
    const unsigned own = bits_as<unsigned>(peak) >> 23;
    return own < 15 ? 15 : own;
  }
  static __device__ __forceinline__ float scale(float peak) { return bits_as<float>(268 - exponent(peak) << 23); }
  static __device__ __forceinline__ float unscale(float peak) { return bits_as<float>(exponent(peak) - 14 << 23); }

  __device__ __forceinline__ void rescale(float (&sums)[ROWS * CHANNELS]) const {
    if (W::KIND != SOFTMAX && !SCALES) return;
#pragma unroll
    for (int i = 0; i < ROWS; i++)
#pragma unroll
      for (int j = 0; j < CHANNELS; j++) sums[held<CHANNELS>(i, j)] *= factors[i];
  }

  // Eight weights as a left operand of tensor cores. Every piece has its weight's sign and is not
  // 0, so that an infinity among the values stays one.
  static __device__ __forceinline__ void cut(const float *weights, unsigned (&pieces)[W::PIECES][4]) {
    using T = typename W::Element;
    constexpr float SHRUNK = SCALES ? 1 - 0x1p-10f : 1 - 0x1p-7f;
    const auto less = [](float value, uint16 piece) {
      return W::KIND == WEIGHTS && fabsf(value) == -lowest() ? value : value - widen(T{piece});
    };
#pragma unroll
    for (int r = 0; r < 4; r++) {
      float low = weights[2 * r], high = weights[2 * r + 1];
#pragma unroll
      for (int n = 0; n < W::PIECES - 1; n++) {
        pieces[n][r] = to_pair(T{}, low * SHRUNK, high * SHRUNK);
        low = less(low, pieces[n][r]), high = less(high, pieces[n][r] >> 16);
      }
      pieces[W::PIECES - 1][r] = to_pair(T{}, low, high);
    }
  }

  __device__ __forceinline__ void finish(const float (&sums)[ROWS * CHANNELS]) const {
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      const Index query = own.top + layout.row(i);
      const bool live = work.QUERIES % W::ROWS == 0 || query < work.QUERIES;
      float values[W::LANES], factor = SCALES ? unscale(peaks[i]) : 1;
      if constexpr (W::KIND != WEIGHTS)
        values[0] = across_row(totals[i], [&](float &a, float b) { work.combine(a, b); });
      if constexpr (W::KIND == STATISTIC) {
        if (live && threadIdx.x % Layout::MEMBERS == 0) work.finish(own.head, query, 0, values);
        continue;
      }
      if constexpr (W::KIND == SOFTMAX) factor = values[0] == 0 && (W::GUARDED || !work.KEYS) ? 1 : 1 / values[0];
      if (W::CLEANS && !(values[0] > 0)) factor = 0;
#pragma unroll
      for (int j = 0; j < CHANNELS; j += W::LANES) {
#pragma unroll
        for (int n = 0; n < W::LANES; n++) values[n] = sums[held<CHANNELS>(i, j + n)] * factor;
        if (live && (W::CHANNELS == W::WIDTH || layout.channel(j) < W::CHANNELS))
          work.finish(own.head, query, layout.channel(j) / W::LANES, values);
      }
    }
  }
};
