// A product of 16-bit floats in which each warp keeps HEIGHT x WIDTH float32 totals.
#pragma once
#include <product.cuh>

template <class W> struct WarpTile {
  using T = typename W::Element;
  static constexpr int STEP = 16, DOWN = W::HEIGHT / 16, ACROSS = W::WIDTH / 16;
  struct Fragments { unsigned lhs[DOWN][4], rhs[ACROSS][4]; };

  const int lane = threadIdx.x % WARP;
  const int top = threadIdx.x / WARP / (W::COLUMNS / W::WIDTH) * W::HEIGHT;
  const int left = threadIdx.x / WARP % (W::COLUMNS / W::WIDTH) * W::WIDTH;
  float totals[DOWN][2 * ACROSS][4] = {};

  // Each eight lanes name the lines of the 8 x 8 square whose corner is at `side` and `depth`.
  template <class Panel>
  __device__ __forceinline__ void read_squares(unsigned (&to)[4], const T *panel, int side,
                                               int depth) const {
    load_matrices<!Panel::ALONG_DEPTH>(to, panel + Panel::at(side, depth) + lane % 8 * Panel::STRIDE);
  }

  __device__ __forceinline__ void read(Fragments &to, const T *stage, int depth) const {
    const int low = lane / 8 % 2 * 8, high = lane / 16 * 8;
#pragma unroll
    for (int i = 0; i < DOWN; i++)
      read_squares<Left<W>>(to.lhs[i], stage, top + 16 * i + low, depth + high);
#pragma unroll
    for (int j = 0; j < ACROSS; j++)
      read_squares<Right<W>>(to.rhs[j], stage + Left<W>::SIZE, left + 16 * j + high, depth + low);
  }

  __device__ __forceinline__ void multiply(const Fragments &from) {
#pragma unroll
    for (int i = 0; i < DOWN; i++)
#pragma unroll
      for (int n = 0; n < 2 * ACROSS; n++) {
        const int j = i % 2 ? 2 * ACROSS - 1 - n : n;  // to and fro, so an operand is always reused
        const unsigned(&pair)[4] = from.rhs[j / 2];
        multiply_matrices(T{}, totals[i][j], from.lhs[i], pair[j % 2 * 2], pair[j % 2 * 2 + 1]);
      }
  }

  template <int STRIDE> __device__ __forceinline__ void spill(float *tile) const {
    float *const corner = tile + (top + lane / 4) * STRIDE + left + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < DOWN; i++)
#pragma unroll
      for (int j = 0; j < 2 * ACROSS; j++) {
        store(corner + 16 * i * STRIDE + 8 * j, totals[i][j][0], totals[i][j][1]);
        store(corner + (16 * i + 8) * STRIDE + 8 * j, totals[i][j][2], totals[i][j][3]);
      }
  }
};

template <class W, class Block = unsigned>
__device__ __forceinline__ void tensor_cores(const W &work, Block block = blockIdx.x) {
  product<WarpTile<W>>(work, block);
}
