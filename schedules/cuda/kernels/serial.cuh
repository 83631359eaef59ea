// One thread for each output, which takes the terms of its reduction in their written order.
#pragma once
#include <scalars.cuh>

template <class... Types> struct States {};
template <class First, class... Rest> struct States<First, Rest...> {
  First value;
  States<Rest...> rest;
};

template <class W> __device__ __forceinline__ void serial(const W &work) {
  using Index = typename W::Index;
  const Index item = Index(blockIdx.x) * W::THREADS + threadIdx.x;
  if (item >= W::ITEMS) return;
  typename W::State state;
  work.start(item, state);
  for (Index step = 0; step < W::STEPS; step++) work.fold(item, step, state);
  work.finish(item, state);
}
