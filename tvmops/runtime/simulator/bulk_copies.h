// The bulk copy engine. A load lands at once, but only its mbarrier orders anyone after it.
#pragma once
#include "mbarriers.h"

namespace sim {

constexpr unsigned LINE_BYTES = 128;

// The start is a word of its own, so that it moves with its buffer.
struct TensorMap {
  char *start;
  unsigned element_bytes, lines;
  uint64_t extents[4], strides[4];
};

// The 16-byte pieces of a line trade places by the line's number among eight.
inline char *swizzled(char *place) {
  return reinterpret_cast<char *>(uintptr_t(place) ^ (uintptr_t(place) >> 3 & 0x70));
}

inline void publish_shared() { threads[position.thread].published = tick(); }

// The engine and wgmma see an ordinary write only after a fence, by its thread or by the reader's.
inline void read_published(const char *instruction, const void *from, size_t bytes) {
  check_operand<READ>(instruction, true, from, bytes, 1);
  const Cell *words = shared.shadow.words + (static_cast<const char *>(from) - shared.start) / 4;
  for (const Cell *word = words; word < words + bytes / 4; word++) {
    const Stamp write = word->write & SPLIT ? shared.shadow.bytes[4 * (word - shared.shadow.words)].write
                                            : word->write;
    if (write >= shared.since && !(write & BULK) && threads[write & THREAD].published <= write &&
        threads[position.thread].published <= write)
      fault(LAUNCH_FAILED, "missing fence: %s reads what thread %u has not published at %s",
            instruction, unsigned(write & THREAD), describe(from).text);
  }
}

template <class Fill>
inline void land(void *own, unsigned bytes, void *barrier, unsigned ranks, Fill fill) {
  if (bytes % 16) fault(LAUNCH_FAILED, "a bulk copy of %u bytes is no multiple of 16", bytes);
  for (ranks = ranks ? ranks : 1u << own_rank(); ranks; ranks &= ranks - 1) {
    char *to = in_block(own, __builtin_ctz(ranks));
    check_operand<WRITE>("cp.async.bulk", true, to, bytes);
    fill(to);
    std::fill_n(shared.shadow.words + (to - shared.start) / 4, bytes / 4,
                Cell{now | BULK | position.thread, 0, 0});
    advance(mbarrier_at(in_block(barrier, __builtin_ctz(ranks))), 0, -long(bytes));
  }
}

inline void copy_bulk(void *to, const void *from, unsigned bytes, void *barrier, unsigned ranks) {
  check_operand<READ>("cp.async.bulk", false, from, bytes);
  land(to, bytes, barrier, ranks, [=](char *place) { memcpy(place, from, bytes); });
}

// Visits the pieces of a box that lie inside the map: in shared memory, in global, and their bytes.
template <Access ACCESS, class Visit>
inline void for_box(const TensorMap &map, const void *box, const int *corner, Visit visit) {
  if (uintptr_t(box) % 1024) misaligned(box, 1024);
  if (corner[0] < 0 || corner[0] * map.element_bytes % 16)
    fault(MISALIGNED_ADDRESS, "misaligned access: a box starts at element %d", corner[0]);
  for (unsigned n = 0; n < map.lines; n++) {
    const uint64_t at[] = {uint64_t(corner[0]), uint64_t(corner[1]) + n, uint64_t(corner[2]),
                           uint64_t(corner[3])};
    char *line = map.start;
    bool inside = true;
    for (int axis = 0; axis < 4; axis++)
      inside &= at[axis] < map.extents[axis], line += at[axis] * map.strides[axis];
    if (!inside) continue;
    const unsigned bytes = std::min<size_t>(LINE_BYTES, (map.extents[0] - at[0]) * map.element_bytes);
    check_operand<ACCESS>("cp.async.bulk.tensor", false, line, bytes, 1);
    for (unsigned piece = 0; piece < bytes; piece += 16)
      visit(swizzled((char *)box + n * LINE_BYTES + piece), line + piece, std::min(16u, bytes - piece));
  }
}

inline void copy_box(void *to, const void *opaque, const int *corner, void *barrier, unsigned ranks) {
  const TensorMap &map = *static_cast<const TensorMap *>(opaque);
  land(to, map.lines * LINE_BYTES, barrier, ranks, [&](char *box) {
    memset(box, 0, map.lines * LINE_BYTES);
    for_box<READ>(map, box, corner, memcpy);
  });
}

// It reads as late as it may, so a source that changes before the await gives a wrong result.
inline void store_box(const void *opaque, const int *corner, const void *from) {
  for_box<WRITE>(*static_cast<const TensorMap *>(opaque), from, corner,
                   [](char *piece, char *to, unsigned bytes) {
                     read_published("cp.async.bulk.tensor", piece, bytes);
                     threads[position.thread].stores.push_back({to, piece, bytes});
                   });
}

inline void await_stores() {
  for (const Store &store : threads[position.thread].stores) {
    touch<READ>(shared, store.from, store.bytes);
    memcpy(store.to, store.from, store.bytes);
  }
  threads[position.thread].stores.clear();
}

}  // namespace sim
