// Running totals. MEMBERS threads share a line: each folds its own stretch, learns the total of
// those before it, and walks its stretch again. Output n takes the first n + OFFSET steps.
#pragma once
#include <scalars.cuh>

template <class W, class Block = unsigned>
__device__ __forceinline__ void scan(const W &work, Block block = blockIdx.x) {
  using Index = typename W::Index;
  using Total = typename W::Total;
  constexpr int GROUPS = W::THREADS / W::MEMBERS;
  const Index SPAN = (work.OUTPUTS + W::MEMBERS - 1) / W::MEMBERS;
  const int member = threadIdx.x / GROUPS;
  const Index line = Index(block) * GROUPS + threadIdx.x % GROUPS;
  const Index first = member * SPAN;
  const Index stop = line < work.LINES ? least<Index>(first + SPAN, work.OUTPUTS) : 0;
  const auto take = [&](Index step, Total &total) {
    if (step >= 0 && step < work.STEPS)
      for (Index inner = 0; inner < work.INNER; inner++) work.fold(line, step, inner, total);
  };

  Total total;
  work.start(total);
  for (Index step = 0; first < stop && step < work.OFFSET - 1; step++) take(step, total);
  if constexpr (W::MEMBERS > 1) {
    Total own, *stretches = (Total *)shared_memory();
    work.start(own);
    for (Index n = first; n < stop; n++) take(n + work.OFFSET - 1, own);
    stretches[threadIdx.x] = own;
    __syncthreads();
    for (int before = 0; before < member; before++)
      work.combine(total, stretches[before * GROUPS + threadIdx.x % GROUPS]);
  }
  for (Index n = first; n < stop; n++) {
    take(n + work.OFFSET - 1, total);
    work.finish(line, n, total);
  }
}
