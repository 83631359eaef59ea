// MEMBERS threads keep one row in their registers through all the passes over it.
#pragma once
#include <groups.cuh>

template <class W> __device__ __forceinline__ void rows(const W &work) {
  using Index = typename W::Index;
  const Index row = Index(blockIdx.x) * (W::THREADS / W::MEMBERS) + threadIdx.x / W::MEMBERS;
  // A group past the end repeats the last row, because shuffles and barriers need every thread.
  work.passes(least<Index>(row, W::ROWS - 1), threadIdx.x % W::MEMBERS, row < W::ROWS);
}
