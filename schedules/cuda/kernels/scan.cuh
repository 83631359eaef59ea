// Running totals. MEMBERS threads share a line: each folds its own stretch, learns the total of
// those before it, and walks its stretch again. Output n takes the first n + OFFSET steps.
#pragma once
#include <scalars.cuh>

template <class W> __device__ __forceinline__ void scan(const W &work) {
  using Index = typename W::Index;
  using Total = typename W::Total;
  constexpr int GROUPS = W::THREADS / W::MEMBERS;
  constexpr Index SPAN = (W::OUTPUTS + W::MEMBERS - 1) / W::MEMBERS;
  const int member = threadIdx.x / GROUPS;
  const Index line = Index(blockIdx.x) * GROUPS + threadIdx.x % GROUPS;
  const Index first = member * SPAN;
  const Index stop = line < W::LINES ? least<Index>(first + SPAN, W::OUTPUTS) : 0;
  const auto take = [&](Index step, Total &total) {
    if (step >= 0 && step < W::STEPS)
      for (Index inner = 0; inner < W::INNER; inner++) work.fold(line, step, inner, total);
  };

  Total total;
  work.start(total);
  for (Index step = 0; first < stop && step < W::OFFSET - 1; step++) take(step, total);
  if constexpr (W::MEMBERS > 1) {
    Total own, *stretches = (Total *)shared_memory();
    work.start(own);
    for (Index n = first; n < stop; n++) take(n + W::OFFSET - 1, own);
    stretches[threadIdx.x] = own;
    __syncthreads();
    for (int before = 0; before < member; before++)
      work.combine(total, stretches[before * GROUPS + threadIdx.x % GROUPS]);
  }
  for (Index n = first; n < stop; n++) {
    take(n + W::OFFSET - 1, total);
    work.finish(line, n, total);
  }
}
