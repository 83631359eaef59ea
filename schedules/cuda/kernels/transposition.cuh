// A square tile is read along the input's rows and written along the output's, via shared memory.
#pragma once
#include <scalars.cuh>

template <class W, class Block = unsigned>
__device__ __forceinline__ void transposition(const W &work, Block block = blockIdx.x) {
  using Index = typename W::Index;
  constexpr int SIDE = W::SIDE, STRIDE = SIDE + 1;  // so that a column lies in different banks
  constexpr int LINES = W::THREADS / SIDE;
  const Index ACROSS = (work.COLUMNS + SIDE - 1) / SIDE, DOWN = (work.ROWS + SIDE - 1) / SIDE;
  const Index batch = block / (ACROSS * DOWN), top = block / ACROSS % DOWN * SIDE;
  const Index left = block % ACROSS * SIDE;
  const int along = threadIdx.x % SIDE, line = threadIdx.x / SIDE;
  auto *tile = (typename W::Value *)shared_memory();
#pragma unroll
  for (int n = 0; n < SIDE; n += LINES)
    work.read(batch, least<Index>(top + along, work.ROWS - 1),
              least<Index>(left + line + n, work.COLUMNS - 1), tile[(line + n) * STRIDE + along]);
  __syncthreads();
#pragma unroll
  for (int n = 0; n < SIDE; n += LINES)
    if (top + line + n < work.ROWS && left + along < work.COLUMNS)
      work.write(batch, top + line + n, left + along, tile[along * STRIDE + line + n]);
}
