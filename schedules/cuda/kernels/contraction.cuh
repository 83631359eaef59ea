// A product in which each thread keeps HEIGHT x WIDTH totals in registers.
#pragma once
#include <product.cuh>

// The COUNT rows of a panel that one of THREADS threads multiplies. They are chosen so that it
// reads whole vectors, and its neighbours the vectors beside them.
template <class Panel, class T, int COUNT, int THREADS> struct Share {
  static constexpr int WIDEST = 16 / sizeof(T);
  static constexpr int RUN = Panel::ALONG_DEPTH ? 1 : COUNT < WIDEST ? COUNT : WIDEST;

  static __device__ __forceinline__ int row(int thread, int n) {
    return (n / RUN * THREADS + thread) * RUN + n % RUN;
  }

  template <int STEP>
  static __device__ __forceinline__ void read(T (&to)[STEP][COUNT], const T *panel, int thread,
                                              int depth) {
    constexpr int DEEP = Panel::ALONG_DEPTH ? STEP : 1;
#pragma unroll
    for (int step = 0; step < STEP; step += DEEP)
#pragma unroll
      for (int n = 0; n < COUNT; n += RUN) {
        const auto run = load<DEEP * RUN>(panel + Panel::at(row(thread, n), depth + step));
#pragma unroll
        for (int lane = 0; lane < DEEP * RUN; lane++)
          to[step + lane % DEEP][n + lane / DEEP] = run.at[lane];
      }
  }
};

template <class W> struct RegisterTile {
  using T = typename W::Total;
  static constexpr int STEP = W::STEP, DOWN = W::ROWS / W::HEIGHT, ACROSS = W::COLUMNS / W::WIDTH;
  using Rows = Share<Left<W>, T, W::HEIGHT, DOWN>;
  using Columns = Share<Right<W>, T, W::WIDTH, ACROSS>;
  struct Fragments { T lhs[STEP][W::HEIGHT], rhs[STEP][W::WIDTH]; };

  // A warp is 4 x 8 threads.
  const int y = threadIdx.x / WARP / (ACROSS / 8) * 4 + threadIdx.x % WARP / 8;
  const int x = threadIdx.x / WARP % (ACROSS / 8) * 8 + threadIdx.x % 8;
  T totals[W::HEIGHT][W::WIDTH] = {};

  __device__ __forceinline__ void read(Fragments &to, const T *stage, int depth) const {
    Rows::read(to.lhs, stage, y, depth);
    Columns::read(to.rhs, stage + Left<W>::SIZE, x, depth);
  }

  __device__ __forceinline__ void multiply(const Fragments &from) {
#pragma unroll
    for (int step = 0; step < STEP; step++)
#pragma unroll
      for (int i = 0; i < W::HEIGHT; i++)
#pragma unroll
        for (int n = 0; n < W::WIDTH; n++) {
          const int j = i % 2 ? W::WIDTH - 1 - n : n;  // to and fro, so an operand is always reused
          totals[i][j] = multiply_add(from.lhs[step][i], from.rhs[step][j], totals[i][j]);
        }
  }

  template <int STRIDE> __device__ __forceinline__ void spill(T *tile) const {
#pragma unroll
    for (int i = 0; i < W::HEIGHT; i++)
#pragma unroll
      for (int j = 0; j < W::WIDTH; j++)
        tile[Rows::row(y, i) * STRIDE + Columns::row(x, j)] = totals[i][j];
  }
};

template <class W, class Block = unsigned>
__device__ __forceinline__ void contraction(const W &work, Block block = blockIdx.x) {
  product<RegisterTile<W>>(work, block);
}
