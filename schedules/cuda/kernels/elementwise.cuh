// Each thread computes UNROLL vectors of the output, and stores them only when all loads are done.
#pragma once
#include <scalars.cuh>

template <class W, class Block = unsigned>
__device__ __forceinline__ void elementwise(const W &work, Block block = blockIdx.x) {
  using Index = typename W::Index;
  const Index first = Index(block) * (W::THREADS * W::UNROLL) + threadIdx.x;
  if (first >= work.ITEMS) return;
  typename W::Value values[W::UNROLL][W::LANES];
#pragma unroll
  for (int n = 0; n < W::UNROLL; n++) {
    const Index item = first + n * W::THREADS;
    work.compute(item < work.ITEMS ? item : first, values[n]);
  }
#pragma unroll
  for (int n = 0; n < W::UNROLL; n++)
    if (first + n * W::THREADS < work.ITEMS) work.write(first + n * W::THREADS, values[n]);
}
