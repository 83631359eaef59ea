// Global memory: the allocations, and the part of them that one launch is given.
#pragma once
#include <unistd.h>

#include <cstring>
#include <map>

#include "checks.h"

namespace sim {

// All ones is a NaN in every float type, so a value that was never written shows.
constexpr int POISON = 0xff;

// Regions by their start. Each lies in a mapping of its own, before its shadow.
inline std::map<const char *, Region> allocations;
inline size_t padded(size_t size) { return (size + 511) / 256 * 256; }
inline size_t mapped(size_t size) { return padded(size) + padded(size) / 4 * 5 * sizeof(Cell); }

inline char *allocate(size_t size, int device) {
  static int count;
  size_t physical = size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  char *start = size <= physical / 2 ? reserve(mapped(size)) : nullptr;
  if (!start) return nullptr;
  memset(start, POISON, size);
  Cell *words = reinterpret_cast<Cell *>(start + padded(size));
  allocations[start] = {start, size, {words, words + padded(size) / 4}, 0, 0, "global allocation",
                        count++, false, device};
  return start;
}

inline bool release(const char *start) {
  auto found = allocations.find(start);
  if (found == allocations.end()) return false;
  munmap(found->second.start, mapped(found->second.size));
  allocations.erase(found);
  return true;
}

inline const Region *allocation_of(const char *p, size_t bytes) {
  auto after = allocations.upper_bound(p);
  if (after == allocations.begin()) return nullptr;
  const Region &region = (--after)->second;
  return region.holds(p, bytes) ? &region : nullptr;
}

struct Bound { char *start; int64_t bytes; int number; };

inline void open_everything() {
  globals.clear();
  for (auto &entry : allocations) globals.push_back(entry.second);
}

// Each bound lies in an allocation. Those that overlap become one region.
inline void open_only(std::vector<Bound> bounds) {
  globals.clear();
  std::sort(bounds.begin(), bounds.end(), [](auto &a, auto &b) { return a.start < b.start; });
  for (const Bound &bound : bounds) {
    if (!globals.empty() && globals.back().holds(bound.start, 1)) {
      Region &last = globals.back();
      last.size = std::max<size_t>(last.size, bound.start + bound.bytes - last.start);
      continue;
    }
    const Region &whole = *allocation_of(bound.start, bound.bytes);
    globals.push_back({bound.start, size_t(bound.bytes), whole.shadow,
                       size_t(bound.start - whole.start), 0, "global buffer", bound.number});
  }
}

// In an arena, the buffer that a kernel overruns into is often another of its arguments, and so
// legal. While this object lives, the kernel works on copies that lie far apart.
class Separation {
 public:
  explicit Separation(std::vector<char *> &arguments) {
    for (const Region &region : globals) {
      // Without a pointer of its own, a buffer is reached from another's, and must stay beside it.
      if (std::find(arguments.begin(), arguments.end(), region.start) == arguments.end()) return;
      stride = std::max(stride, 3 * padded(region.size) + (1 << 20));
    }
    if (globals.size() < 2 || !(copies = reserve(stride * (globals.size() + 1)))) return;
    const std::vector<char *> given = arguments;
    for (Region &region : globals) {
      homes.push_back(region.start);
      char *copy = copies + homes.size() * stride + uintptr_t(region.start) % 256;
      memcpy(copy, region.start, region.size);
      for (size_t i = 0; i < given.size(); i++)
        if (region.holds(given[i], 1)) arguments[i] = copy + (given[i] - region.start);
      region.start = copy;
    }
  }

  ~Separation() {
    for (size_t i = 0; i < homes.size(); i++)
      if (globals[i].written) memcpy(homes[i], globals[i].start, globals[i].size);
    if (copies) munmap(copies, stride * (homes.size() + 1));
  }

 private:
  size_t stride = 0;
  char *copies = nullptr;
  std::vector<char *> homes;
};

}  // namespace sim
