// Checks each access of a kernel against the memory that its launch may touch.
#pragma once
#include "races.h"

namespace sim {

// A word has one cell until a part of it is touched alone. Then its stamp says SPLIT, and its four
// cells in `bytes` count.
struct Shadow { Cell *words, *bytes; };

struct Region {
  char *start;
  size_t size;
  Shadow shadow;
  size_t skipped;  // bytes that the shadow covers before `start`
  Stamp since;
  const char *kind;
  int number;
  bool written;
  int device;

  bool holds(const void *p, size_t bytes) const {
    size_t offset = uintptr_t(p) - uintptr_t(start);
    return offset < size && bytes <= size - offset;
  }
};

// The margins keep an overrun from landing in anything legal.
constexpr size_t SHARED_MARGIN = MAX_CLUSTER * MAX_SHARED;
alignas(1024) inline char shared_bytes[3 * SHARED_MARGIN];
inline Cell shared_words[SHARED_MARGIN / 4], shared_parts[SHARED_MARGIN];
inline Region shared;
inline std::vector<Region> globals;

inline void open_shared(size_t size) {
  position.shared_stride = (size + 1023) / 1024 * 1024;
  size += (position.cluster - 1) * position.shared_stride;
  shared = {shared_bytes + SHARED_MARGIN, size, {shared_words, shared_parts}, 0, 0, "shared memory", -1};
}

struct Place { char text[128]; };

[[gnu::cold]] inline Place describe(const void *address) {
  const char *p = static_cast<const char *>(address);
  auto gap = [p](const Region &r) {
    return p < r.start ? r.start - p : std::max<ptrdiff_t>(p - (r.start + r.size) + 1, 0);
  };
  const Region *nearest = &shared;
  for (const Region &region : globals)
    if (gap(region) < gap(*nearest)) nearest = &region;
  Place place;
  char number[16] = "";
  if (nearest->number >= 0) snprintf(number, sizeof number, " %d", nearest->number);
  if (p >= launch.stack && p < launch.stack_end)
    snprintf(place.text, sizeof place.text, "the thread's local memory");
  else if (gap(*nearest) > ptrdiff_t(1) << 36)
    snprintf(place.text, sizeof place.text, "address %p, near none of the launch's memory", address);
  else
    snprintf(place.text, sizeof place.text, "offset %td of %s%s, which has %zu bytes",
             p - nearest->start, nearest->kind, number, nearest->size);
  return place;
}

inline const char *const ACCESS_NAMES[] = {"read", "write", "atomic update"};

[[noreturn]] inline void misaligned(const void *p, unsigned long alignment) {
  fault(MISALIGNED_ADDRESS, "misaligned access: it needs %lu-byte alignment at %s", alignment,
        describe(p).text);
}

[[noreturn, gnu::cold]] inline void race(Access access, const void *p, const Cell &cell,
                                         const Stamp *rival) {
  unsigned thread = *rival & THREAD;
  if (*rival & IN_FLIGHT)
    fault(LAUNCH_FAILED, "race with a copy that thread %u has not awaited: %s at %s", thread,
          ACCESS_NAMES[access], describe(p).text);
  Access before = rival == &cell.write ? WRITE : *rival & ATOMIC ? UPDATE : READ;
  fault(LAUNCH_FAILED, "race: %s after the %s of thread %u of block %u at %s", ACCESS_NAMES[access],
        ACCESS_NAMES[before], thread, block_of(*rival), describe(p).text);
}

template <Access ACCESS> inline void touch_cell(Cell &cell, const Region &region, size_t at) {
  if (const Stamp *rival = record<ACCESS>(cell, region.since))
    race(ACCESS, region.start + (at - region.skipped), cell, rival);
}

template <Access ACCESS> inline void touch(Region &region, const void *p, size_t bytes) {
  if (ACCESS != READ) region.written = true;
  size_t at = static_cast<const char *>(p) - region.start + region.skipped;
  for (size_t end = at + bytes; at < end;) {
    Cell &word = region.shadow.words[at / 4];
    bool split = word.write & SPLIT && word.write >= region.since;
    if (!split && at % 4 == 0 && end - at >= 4) {
      touch_cell<ACCESS>(word, region, at);
      at += 4;
      continue;
    }
    if (!split) {
      std::fill_n(region.shadow.bytes + at / 4 * 4, 4, word);
      word.write = now | SPLIT;
    }
    touch_cell<ACCESS>(region.shadow.bytes[at], region, at);
    at++;
  }
}

inline Region *global_region(const void *p, size_t bytes) {
  for (Region &region : globals)
    if (region.holds(p, bytes)) return &region;
  return nullptr;
}

template <Access ACCESS> void check(const void *p, unsigned long bytes) {
  if (ACCESS != UPDATE && p >= launch.stack && p < launch.stack_end) return;
  if (ACCESS == UPDATE && uintptr_t(p) % bytes) misaligned(p, bytes);
  if (Region *region = shared.holds(p, bytes) ? &shared : global_region(p, bytes))
    return touch<ACCESS>(*region, p, bytes);
  if (ACCESS == READ && p >= launch.image->start && p < launch.image->end) return;
  fault(ILLEGAL_ADDRESS, "overrun: %s of %lu bytes at %s", ACCESS_NAMES[ACCESS], bytes,
        describe(p).text);
}

// For an instruction that takes an aligned address in one kind of memory.
template <Access ACCESS>
void check_operand(const char *instruction, bool in_shared, const void *p, size_t bytes,
                   size_t alignment = 16) {
  alignment = std::min(alignment, bytes);
  if (uintptr_t(p) % alignment) misaligned(p, alignment);
  Region *region = in_shared ? &shared : global_region(p, bytes);
  if (!region || !region->holds(p, bytes))
    fault(ILLEGAL_ADDRESS, "overrun: %s needs %zu bytes of %s memory at %s", instruction, bytes,
          in_shared ? "shared" : "global", describe(p).text);
  touch<ACCESS>(*region, p, bytes);
}

}  // namespace sim
