// Attention in 16 bits, by `mma`. A warp keeps HEIGHT rows, whose weights never leave its registers.
#pragma once
#include <block_attention.cuh>

template <class W> struct WarpRows : MatrixLayout<W::HEIGHT> {
  using T = typename W::Element;
  static constexpr int DOWN = W::HEIGHT / 16, COUNT = W::COLUMNS / 4, CHANNELS = W::WIDTH / 4;
  const int lane = threadIdx.x % WARP, low = lane / 8 % 2 * 8, high = lane / 16 * 8;

  __device__ __forceinline__ WarpRows() : MatrixLayout<W::HEIGHT>{int(threadIdx.x / WARP * W::HEIGHT)} {}

  template <class Panel>
  __device__ __forceinline__ void read_squares(unsigned (&to)[4], const T *panel, int side, int depth) const {
    load_matrices<!Panel::ALONG_DEPTH>(to, panel + Panel::at(side, depth) + lane % 8 * Panel::STRIDE);
  }

  // 16 x 16 totals.
  static __device__ __forceinline__ void add_product(float *totals, const unsigned (&a)[4], const unsigned (&b)[4]) {
    multiply_matrices(T{}, *(float(*)[4])totals, a, b[0], b[1]);
    multiply_matrices(T{}, *(float(*)[4])(totals + 4), a, b[2], b[3]);
  }

  template <class Left, class Right>
  __device__ __forceinline__ void multiply(float (&dots)[2 * DOWN * COUNT], const T *left, const T *right) const {
#pragma unroll
    for (int depth = 0; depth < W::DEPTH; depth += 16) {
      unsigned lhs[DOWN][4], rhs[4];
#pragma unroll
      for (int i = 0; i < DOWN; i++) read_squares<Left>(lhs[i], left, this->top + 16 * i + low, depth + high);
#pragma unroll
      for (int key = 0; key < W::COLUMNS; key += 16) {
        read_squares<Right>(rhs, right, key + high, depth + low);
#pragma unroll
        for (int i = 0; i < DOWN; i++) add_product(dots + held<COUNT>(2 * i, key / 4), lhs[i], rhs);
      }
    }
  }

  template <class State>
  __device__ __forceinline__ void accumulate(float (&sums)[2 * DOWN * CHANNELS], const float (&weights)[2 * DOWN * COUNT],
                                             const Panels<W> &panels) const {
#pragma unroll
    for (int key = 0; key < W::COLUMNS; key += 16) {
      unsigned pieces[DOWN][W::PIECES][4], rhs[4];
#pragma unroll
      for (int i = 0; i < DOWN; i++) State::cut(weights + held<COUNT>(2 * i, key / 4), pieces[i]);
#pragma unroll
      for (int channel = 0; channel < W::WIDTH; channel += 16) {
        read_squares<typename Panels<W>::Values>(rhs, panels.values, channel + high, key + low);
#pragma unroll
        for (int n = 0; n < W::PIECES * DOWN; n++)
          add_product(sums + held<CHANNELS>(n % DOWN * 2, channel / 4), pieces[n % DOWN][n / DOWN], rhs);
      }
    }
  }
};

template <class W, class Block = unsigned>
__device__ __forceinline__ void tensor_core_attention(const W &work, Block block = blockIdx.x) {
  block_attention<WarpRows<W>>(work, block);
}
