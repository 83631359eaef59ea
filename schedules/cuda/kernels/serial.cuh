// One thread for each output, which takes the terms of its reduction in their written order.
#pragma once
#include <scalars.cuh>

template <class... Types> struct States {};
template <class First, class... Rest> struct States<First, Rest...> {
  First value;
  States<Rest...> rest;
};

template <class W, class Block = unsigned>
__device__ __forceinline__ void serial(const W &work, Block block = blockIdx.x) {
  using Index = typename W::Index;
  const Index item = Index(block) * W::THREADS + threadIdx.x;
  if (item >= work.ITEMS) return;
  typename W::State state;
  work.start(item, state);
  if constexpr (W::RAGGED) {
    for (Index span = 0, first, stop; span < work.SPANS; span++) {
      work.range(item, span, first, stop);
      for (Index step = first; step < stop; step++) work.fold(item, step, state);
    }
  } else {
    for (Index step = 0; step < work.STEPS; step++) work.fold(item, step, state);
  }
  work.finish(item, state);
}
