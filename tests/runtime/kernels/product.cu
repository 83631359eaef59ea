// A tiled product on tensor cores, fed by two stages of asynchronous copies.
// c[M][N] = a[M][K] b[K][N], for any M. N and K are multiples of 32.
#include "primitives.cuh"

enum Flaw { NONE, NO_AWAIT, SHORT_AWAIT, NO_BARRIER_AFTER_AWAIT, NO_BARRIER_BEFORE_REFILL };
template <class T> struct Arguments { const T *a, *b; float *c; const int *sizes; };
struct alignas(8) Pair { float v[2]; };

template <class T> __device__ __forceinline__ void product(Arguments<T> p) {
  constexpr int TILE = 32, PITCH = 40;
  const int M = p.sizes[0], N = p.sizes[1], K = p.sizes[2], flaw = p.sizes[3];
  auto tiles = reinterpret_cast<T(*)[2][TILE][PITCH]>(shared_memory());
  int top = blockIdx.x / (N / TILE) * TILE, left = blockIdx.x % (N / TILE) * TILE;
  int lane = threadIdx.x % 32, i = threadIdx.x / 64 * 16, j = threadIdx.x / 32 % 2 * 16;
  auto fetch = [&](int step) {
    int row = threadIdx.x / 4, column = threadIdx.x % 4 * 8, k = step * TILE;
    if (k < K) {
      copy_async<16>(&tiles[step % 2][0][row][column], p.a + (top + row) * K + k + column, top + row < M);
      copy_async<16>(&tiles[step % 2][1][row][column], p.b + (k + row) * N + left + column, true);
    }
    commit_copies();
  };
  float sums[2][4] = {};
  fetch(0);
  for (int step = 0; step < K / TILE; step++) {
    fetch(step + 1);
    if (flaw == SHORT_AWAIT) await_copies<2>();
    else if (flaw != NO_AWAIT) await_copies<1>();
    if (flaw != NO_BARRIER_AFTER_AWAIT) __syncthreads();
#pragma unroll
    for (int k = 0; k < TILE; k += 16) {
      unsigned a[4], b[4];
      load_matrices<false>(a, &tiles[step % 2][0][i + lane % 16][k + lane / 16 * 8]);
      load_matrices<true>(b, &tiles[step % 2][1][k + lane % 16][j + lane / 16 * 8]);
      multiply_matrices(T(), sums[0], a, b[0], b[1]);
      multiply_matrices(T(), sums[1], a, b[2], b[3]);
    }
    if (flaw != NO_BARRIER_BEFORE_REFILL) __syncthreads();
  }
  for (int n = 0; n < 2; n++)
    for (int m = 0; m < 2; m++) {
      int row = top + i + lane / 4 + 8 * m, column = left + j + 8 * n + lane % 4 * 2;
      if (row < M) *(Pair *)(p.c + row * N + column) = Pair{{sums[n][2 * m], sums[n][2 * m + 1]}};
    }
}

extern "C" __global__ void __launch_bounds__(128, 1) product_float16(Arguments<half> a) { product(a); }
extern "C" __global__ void __launch_bounds__(128, 1) product_bfloat16(Arguments<bfloat> a) { product(a); }
