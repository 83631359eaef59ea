// What nvcc gives every source without an include. g++ reads this file before a kernel's source.
#pragma once
#include "calls.h"
#include "device_math.h"

// Everything is inlined into a kernel, so each use of a barrier has an address of its own.
#define __global__ __attribute__((flatten, noinline))
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__
// g++ would take it as leave to move an access across a barrier.
#define __restrict__

typedef __SIZE_TYPE__ size_t;

namespace sim {

struct Index { unsigned x, y, z; };

template <class A> A parameter_of(void (*)(A));
constexpr unsigned max_threads(unsigned threads, unsigned = 0) { return threads; }

template <class T> __forceinline__ Bits bits_of(T value) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "a warp exchanges 32 or 64 bits");
  if constexpr (sizeof(T) == 4) return __builtin_bit_cast(unsigned, value);
  else return __builtin_bit_cast(Bits, value);
}

// As with CUDA's overloads, a narrow integer is promoted and a struct is refused.
template <class T> __forceinline__ T shuffle(Operation how, unsigned mask, T value, int operand,
                                             int width) {
  Bits bits = exchange(how, mask, bits_of(value), operand, width);
  if constexpr (sizeof(T) == 4) return __builtin_bit_cast(T, unsigned(bits));
  else return __builtin_bit_cast(T, bits);
}

}  // namespace sim

#define threadIdx (sim::Index{sim::thread_index(), 0, 0})
#define blockIdx (sim::Index{sim::block_index(), 0, 0})
#define blockDim (sim::Index{sim::block_size(), 1, 1})
#define gridDim (sim::Index{sim::grid_size(), 1, 1})
constexpr int warpSize = 32;

__forceinline__ void __syncthreads() { sim::barrier(0); }
__forceinline__ int __syncthreads_or(int vote) { return sim::barrier(vote) != 0; }
__forceinline__ void __syncwarp(unsigned mask = ~0u) { sim::exchange(sim::SYNC_WARP, mask, 0, 0, 32); }

// The lanes that this warp has. No test here can see which of them have taken a branch.
__forceinline__ unsigned __activemask() {
  unsigned left = sim::block_size() - sim::thread_index() / 32 * 32;
  return left < 32 ? (1u << left) - 1 : ~0u;
}

#define TVMOPS_SIM_SHUFFLE(name, how)                                                            \
  template <class T> __forceinline__ auto name(unsigned mask, T value, int by, int width = 32) { \
    return sim::shuffle(sim::how, mask, +value, by, width);                                      \
  }
TVMOPS_SIM_SHUFFLE(__shfl_sync, SHUFFLE)
TVMOPS_SIM_SHUFFLE(__shfl_up_sync, SHUFFLE_UP)
TVMOPS_SIM_SHUFFLE(__shfl_down_sync, SHUFFLE_DOWN)
TVMOPS_SIM_SHUFFLE(__shfl_xor_sync, SHUFFLE_XOR)

__forceinline__ unsigned __ballot_sync(unsigned mask, int vote) {
  return sim::exchange(sim::BALLOT, mask, vote != 0, 0, 32);
}
__forceinline__ int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
__forceinline__ int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T> __forceinline__ unsigned __match_any_sync(unsigned mask, T value) {
  return sim::exchange(sim::MATCH_ANY, mask, sim::bits_of(+value), 0, 32);
}

#define TVMOPS_SIM_ATOMIC(name, how, T) \
  __forceinline__ T name(T *address, T value) { return sim::atomic(sim::how, address, value); }
#define TVMOPS_SIM_ATOMICS(name, how) \
  TVMOPS_SIM_ATOMIC(name, how, int)   \
  TVMOPS_SIM_ATOMIC(name, how, unsigned) TVMOPS_SIM_ATOMIC(name, how, unsigned long long)
TVMOPS_SIM_ATOMICS(atomicAdd, ADD)
TVMOPS_SIM_ATOMICS(atomicMin, MIN)
TVMOPS_SIM_ATOMICS(atomicMax, MAX)
// CUDA has no atomicAdd for this type.
TVMOPS_SIM_ATOMIC(atomicMin, MIN, long long)
TVMOPS_SIM_ATOMIC(atomicMax, MAX, long long)

// One of these follows the source for each kernel. It is what cuModuleGetFunction finds.
#define TVMOPS_SIM_KERNEL(name, cluster, ...)                                                 \
  [[gnu::no_sanitize("thread", "undefined")]] static void tvmops_sim_run_##name(const void *a) { \
    name(*static_cast<const decltype(sim::parameter_of(name)) *>(a));                         \
  }                                                                                           \
  extern "C" [[gnu::visibility("default")]] const sim::Kernel tvmops_sim_kernel_##name = {    \
      tvmops_sim_run_##name, sizeof(sim::parameter_of(name)), sim::max_threads(__VA_ARGS__), cluster};
