// A square tile is read along the input's rows and written along the output's, via shared memory.
#pragma once
#include <scalars.cuh>

template <class W> __device__ __forceinline__ void transposition(const W &work) {
  using Index = typename W::Index;
  constexpr int SIDE = W::SIDE, STRIDE = SIDE + 1;  // so that a column lies in different banks
  constexpr int LINES = W::THREADS / SIDE;
  constexpr Index ACROSS = (W::COLUMNS + SIDE - 1) / SIDE, DOWN = (W::ROWS + SIDE - 1) / SIDE;
  const Index batch = blockIdx.x / (ACROSS * DOWN), top = blockIdx.x / ACROSS % DOWN * SIDE;
  const Index left = blockIdx.x % ACROSS * SIDE;
  const int along = threadIdx.x % SIDE, line = threadIdx.x / SIDE;
  auto *tile = (typename W::Value *)shared_memory();
#pragma unroll
  for (int n = 0; n < SIDE; n += LINES)
    work.read(batch, least<Index>(top + along, W::ROWS - 1),
              least<Index>(left + line + n, W::COLUMNS - 1), tile[(line + n) * STRIDE + along]);
  __syncthreads();
#pragma unroll
  for (int n = 0; n < SIDE; n += LINES)
    if (top + line + n < W::ROWS && left + along < W::COLUMNS)
      work.write(batch, top + line + n, left + along, tile[along * STRIDE + line + n]);
}
