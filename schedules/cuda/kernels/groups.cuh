// Combines a value across neighbouring threads, in an order that never changes.
#pragma once
#include <scalars.cuh>

template <class T> __device__ __forceinline__ T from_partner(T value, int distance) {
  if constexpr (sizeof(T) < 4) return T(__shfl_xor_sync(ALL_LANES, int(value), distance));
  else return __shfl_xor_sync(ALL_LANES, value, distance);
}

// Gives the result to all MEMBERS of each group. The whole block must call it. Groups of several
// warps meet in shared memory, where each call needs a `slot` of its own: 8 bytes for each warp.
template <int MEMBERS, int THREADS, class T, class Combine>
__device__ __forceinline__ T across_group(T value, int slot, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < MEMBERS && distance < WARP; distance *= 2)
    combine(value, from_partner(value, distance));
  if constexpr (MEMBERS > WARP) {
    constexpr int WARPS = MEMBERS / WARP;
    T *partials = (T *)(shared_memory() + slot * (THREADS / WARP * 8));
    if (threadIdx.x % WARP == 0) partials[threadIdx.x / WARP] = value;
    __syncthreads();
    value = partials[threadIdx.x / MEMBERS * WARPS + threadIdx.x % WARPS];
#pragma unroll
    for (int distance = 1; distance < WARPS; distance *= 2)
      combine(value, from_partner(value, distance));
  }
  return value;
}
