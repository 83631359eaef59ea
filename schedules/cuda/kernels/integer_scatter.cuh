// Each thread adds one update to its place. Integers add up to the same in any order.
#pragma once
#include <scalars.cuh>

template <class W, class Block = unsigned>
__device__ __forceinline__ void integer_scatter(const W &work, Block block = blockIdx.x) {
  using Index = typename W::Index;
  using Total = typename W::Total;
  const Index update = Index(block) * W::THREADS + threadIdx.x;
  if (update >= work.UPDATES) return;
  Total value, *place;
  work.aim(update, value, place);
  if (!value) return;
  if constexpr (sizeof(Total) == 8) atomicAdd((uint64 *)place, uint64(value));
  else atomicAdd((uint32 *)place, uint32(value));
}
