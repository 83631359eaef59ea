// MEMBERS threads keep one row in their registers through all the passes over it.
#pragma once
#include <groups.cuh>

template <class W, class Block = unsigned>
__device__ __forceinline__ void rows(const W &work, Block block = blockIdx.x) {
  using Index = typename W::Index;
  const Index row = Index(block) * (W::THREADS / W::MEMBERS) + threadIdx.x / W::MEMBERS;
  // A group past the end repeats the last row, because shuffles and barriers need every thread.
  work.passes(least<Index>(row, work.ROWS - 1), threadIdx.x % W::MEMBERS, row < work.ROWS);
}
