// Attention in float32. A thread keeps HEIGHT rows, which it shares with seven neighbours.
#pragma once
#include <block_attention.cuh>
#include <contraction.cuh>

template <class W> struct ThreadRows {
  using P = Panels<W>;
  static constexpr int ROWS = W::HEIGHT, MEMBERS = 8, DOWN = W::ROWS / ROWS;
  static constexpr int COUNT = W::COLUMNS / MEMBERS, CHANNELS = W::WIDTH / MEMBERS;
  // Both dot products take the first one's rows and keys, since they meet in a thread's registers.
  using Down = Share<typename P::Left, float, ROWS, DOWN>;
  using Across = Share<typename P::Right, float, COUNT, MEMBERS>;
  using Channels = Share<typename P::Values, float, CHANNELS, MEMBERS>;
  using Weights = Panel<float, W::ROWS, W::COLUMNS, false>;
  using Weighted = Share<Weights, float, ROWS, DOWN>;
  const int y = threadIdx.x / MEMBERS, x = threadIdx.x % MEMBERS;

  __device__ __forceinline__ int row(int i) const { return Down::row(y, i); }
  __device__ __forceinline__ int key(int j) const { return Across::row(x, j); }
  __device__ __forceinline__ int channel(int j) const { return Channels::row(x, j); }

  template <class A, class B, int DEPTH, int STEP, int WIDTH>
  __device__ __forceinline__ void add_products(float (&totals)[ROWS * WIDTH], const float *a, const float *b) const {
#pragma unroll 8 / STEP
    for (int depth = 0; depth < DEPTH; depth += STEP) {
      float lhs[STEP][ROWS], rhs[STEP][WIDTH];
      A::read(lhs, a, y, depth);
      B::read(rhs, b, x, depth);
#pragma unroll
      for (int step = 0; step < STEP; step++)
#pragma unroll
        for (int i = 0; i < ROWS; i++)
#pragma unroll
          for (int n = 0; n < WIDTH; n++) {
            const int j = i % 2 ? WIDTH - 1 - n : n;  // to and fro, so an operand is always reused
            totals[held<WIDTH>(i, j)] = fmaf(lhs[step][i], rhs[step][j], totals[held<WIDTH>(i, j)]);
          }
    }
  }

  template <class Left, class Right>
  __device__ __forceinline__ void multiply(float (&dots)[ROWS * COUNT], const float *left, const float *right) const {
    static_assert(Left::ALONG_DEPTH == P::Left::ALONG_DEPTH && Right::ALONG_DEPTH == P::Right::ALONG_DEPTH);
    add_products<Down, Across, W::DEPTH, W::STEP, COUNT>(dots, left, right);
  }

  // The weights of a row reach all its threads through shared memory.
  template <class State>
  __device__ __forceinline__ void accumulate(float (&sums)[ROWS * CHANNELS], const float (&weights)[ROWS * COUNT],
                                             const P &panels) const {
#pragma unroll
    for (int j = 0; j < COUNT; j++)
#pragma unroll
      for (int i = 0; i < ROWS; i += Weighted::RUN) {
        Vector<float, Weighted::RUN> run;
#pragma unroll
        for (int n = 0; n < Weighted::RUN; n++) run.at[n] = weights[held<COUNT>(i + n, j)];
        *(decltype(run) *)(panels.spare + Weights::at(Weighted::row(y, i), key(j))) = run;
      }
    __syncwarp();
    constexpr int STEP = P::Values::ALONG_DEPTH ? W::STEP : 1;
    add_products<Weighted, Channels, W::COLUMNS, STEP, CHANNELS>(sums, panels.spare, panels.values);
  }
};

template <class W, class Block = unsigned>
__device__ __forceinline__ void attention(const W &work, Block block = blockIdx.x) {
  block_attention<ThreadRows<W>>(work, block);
}
