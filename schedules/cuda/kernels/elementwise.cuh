// Each thread computes UNROLL vectors of the output, and stores them only when all loads are done.
#pragma once
#include <scalars.cuh>

template <class W> __device__ __forceinline__ void elementwise(const W &work) {
  using Index = typename W::Index;
  const Index first = Index(blockIdx.x) * (W::THREADS * W::UNROLL) + threadIdx.x;
  if (first >= W::ITEMS) return;
  typename W::Value values[W::UNROLL][W::LANES];
#pragma unroll
  for (int n = 0; n < W::UNROLL; n++) {
    const Index item = first + n * W::THREADS;
    work.compute(item < W::ITEMS ? item : first, values[n]);
  }
#pragma unroll
  for (int n = 0; n < W::UNROLL; n++)
    if (first + n * W::THREADS < W::ITEMS) work.write(first + n * W::THREADS, values[n]);
}
