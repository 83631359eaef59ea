// A header of the kind that templates include.
#pragma once
#include <primitives.cuh>

template <class T> __device__ T block_sum(T value) {
  T *__restrict__ partial = reinterpret_cast<T *>(shared_memory());
  for (int by = 16; by; by /= 2) value += __shfl_xor_sync(~0u, value, by);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  T total = 0;
  for (unsigned warp = 0; warp < blockDim.x / 32; warp++) total += partial[warp];
  return total;
}
