// MEMBERS threads share the terms of an item, and PARTS blocks may each take a range of them.
//
// With ALONG, an item is one output, and neighbouring threads and lanes take neighbouring terms.
// Without, an item is LANES outputs, and neighbouring threads take neighbouring items.
#pragma once
#include <groups.cuh>

template <class W, class Block = unsigned>
__device__ __forceinline__ void reduction(const W &work, Block block = blockIdx.x) {
  using Index = typename W::Index;
  using Total = typename W::Total;
  constexpr int GROUPS = W::THREADS / W::MEMBERS;
  const Index BLOCKS = (work.ITEMS + GROUPS - 1) / GROUPS;
  const Index SPAN = (work.STEPS + W::PARTS - 1) / W::PARTS;
  const int member = W::ALONG ? threadIdx.x % W::MEMBERS : threadIdx.x / GROUPS;
  const int group = W::ALONG ? threadIdx.x / W::MEMBERS : threadIdx.x % GROUPS;
  const Index part = block / BLOCKS, item = block % BLOCKS * GROUPS + group;
  const Index stop = item < work.ITEMS ? least<Index>((part + 1) * SPAN, work.STEPS) : 0;

  Total totals[W::LANES];
  work.start(totals);
  Index step = part * SPAN + member;
  for (; step + (W::UNROLL - 1) * W::MEMBERS < stop; step += W::UNROLL * W::MEMBERS)
#pragma unroll
    for (int n = 0; n < W::UNROLL; n++) work.fold(item, step + n * W::MEMBERS, totals);
#pragma unroll 1
  for (; step < stop; step += W::MEMBERS) work.fold(item, step, totals);

  if constexpr (W::ALONG) {
#pragma unroll
    for (int n = 1; n < W::LANES; n++) work.combine(totals[0], totals[n]);
    totals[0] = across_group<W::MEMBERS, W::THREADS>(
        totals[0], 0, [&](Total &total, Total other) { work.combine(total, other); });
  } else {
    Total *partials = (Total *)shared_memory() + threadIdx.x;
#pragma unroll
    for (int half = W::MEMBERS / 2; half; half /= 2) {
      if (member >= half && member < 2 * half)
#pragma unroll
        for (int n = 0; n < W::LANES; n++) partials[n * W::THREADS] = totals[n];
      __syncthreads();
      if (member < half)
#pragma unroll
        for (int n = 0; n < W::LANES; n++)
          work.combine(totals[n], partials[n * W::THREADS + half * GROUPS]);
    }
  }
  if (member == 0 && item < work.ITEMS) work.finish(item, part, totals);
}
