// A stable merge sort. One kernel sorts runs of CHUNK keys, and each later one merges pairs of runs.
// The LAST hands each key's place to the epilogue.
#pragma once
#include <scalars.cuh>

template <class Key> struct alignas(sizeof(Key) == 8 ? 16 : 8) Ranked {
  Key key;
  uint32 position;

  // Past the end of the line, it comes after all that are real.
  static constexpr uint32 MISSING = ~0u;
  __device__ __forceinline__ bool operator<(const Ranked &other) const {
    const bool by_key = key != other.key && position != MISSING && other.position != MISSING;
    return by_key ? key < other.key : position < other.position;
  }
};

// The first of `low` up to `high` at which the test fails.
template <class Index, class Test> __device__ __forceinline__ Index bisect(Index low, Index high, Test test) {
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    if (test(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

template <class W, class Item, class Index>
__device__ __forceinline__ void hand_on(const W &work, Index line, Index place, const Item &item) {
  if constexpr (W::LAST) {
    work.finish(line, item.position, place);
  } else {
    uint64 *sorted;
    work.sorted(line, sorted);
    ((Item *)sorted)[place] = item;
  }
}

// A bitonic network, in shared memory.
template <class W, class Index> __device__ __forceinline__ void sort_chunk(const W &work, Index line, Index first) {
  using Item = Ranked<typename W::Key>;
  Item *const items = (Item *)shared_memory();
  for (int n = threadIdx.x; n < W::CHUNK; n += W::THREADS) {
    Item item = {0, Item::MISSING};
    if (first + n < work.LENGTH) work.read(line, first + n, item.key), item.position = first + n;
    items[n] = item;
  }
  for (int span = 2; span <= W::CHUNK; span *= 2)
    for (int gap = span / 2; gap; gap /= 2) {
      __syncthreads();
      for (int n = threadIdx.x; n < W::CHUNK / 2; n += W::THREADS) {
        const int low = 2 * n - (n & (gap - 1));
        const Item a = items[low], b = items[low + gap];
        if (low & span ? a < b : b < a) items[low] = b, items[low + gap] = a;
      }
    }
  __syncthreads();
  for (int n = threadIdx.x; n < W::CHUNK && first + n < work.LENGTH; n += W::THREADS)
    hand_on(work, line, first + n, items[n]);
}

// Two threads find which stretches of the two runs make this chunk. There, each item's place is
// its own in its stretch, plus the count of smaller ones in the other.
template <class W, class Index> __device__ __forceinline__ void merge_chunk(const W &work, Index line, Index first) {
  using Item = Ranked<typename W::Key>;
  Item *const items = (Item *)shared_memory();
  Index *const taken = (Index *)(items + W::CHUNK);
  const uint64 *runs;
  work.runs(line, runs);
  const Index start = first / W::RUN / 2 * 2 * W::RUN, before = first - start;
  const Index lefts = least<Index>(W::RUN, work.LENGTH - start);
  const Index rights = least<Index>(W::RUN, work.LENGTH - start - lefts);
  const Item *const left = (const Item *)runs + start, *const right = left + lefts;
  const int count = least<Index>(W::CHUNK, work.LENGTH - first);
  if (threadIdx.x < 2) {
    const Index merged = before + threadIdx.x * count;
    taken[threadIdx.x] = bisect<Index>(merged > rights ? merged - rights : 0, least(merged, lefts),
                                       [&](Index n) { return left[n] < right[merged - 1 - n]; });
  }
  __syncthreads();
  const int middle = taken[1] - taken[0];
  for (int n = threadIdx.x; n < count; n += W::THREADS)
    items[n] = n < middle ? left[taken[0] + n] : right[before - taken[0] + n - middle];
  __syncthreads();
  for (int n = threadIdx.x; n < count; n += W::THREADS) {
    const Item item = items[n];
    const int found = bisect(n < middle ? middle : 0, n < middle ? count : middle, [&](int m) { return items[m] < item; });
    hand_on(work, line, first + (n + found - middle), item);
  }
}

template <class W, class Block = unsigned>
__device__ __forceinline__ void sorting(const W &work, Block block = blockIdx.x) {
  using Index = typename W::Index;
  const Index chunks = (work.LENGTH + W::CHUNK - 1) / W::CHUNK;
  if constexpr (W::RUN > 0) merge_chunk<W, Index>(work, block / chunks, block % chunks * W::CHUNK);
  else sort_chunk<W, Index>(work, block / chunks, block % chunks * W::CHUNK);
}
