// cp.async. From its issue until its await, a copy's destination is poison that none may touch.
#pragma once
#include "scheduler.h"

namespace sim {

inline void stamp_destination(const Copy &copy, Stamp flags) {
  for (size_t at = copy.to - shared.start, end = at + copy.bytes; at < end; at += 4) {
    Cell &word = shared.shadow.words[at / 4];
    Stamp stamp = now | flags | position.thread;
    // The issue was checked as a write of the whole word, so its parts need no cells any more.
    word = {stamp, 0, 0};
  }
}

inline void copy_async(void *to, const void *from, int bytes, bool valid) {
  Thread &thread = threads[position.thread];
  Copy copy = {static_cast<char *>(to), bytes, thread.groups, {}};
  if (valid) {
    check_operand<READ>("cp.async", false, from, bytes);
    memcpy(copy.data, from, bytes);
  }
  check_operand<WRITE>("cp.async", true, to, bytes);
  memset(to, POISON, bytes);
  stamp_destination(copy, IN_FLIGHT);
  thread.copies.push_back(copy);
}

inline void commit_copies() { threads[position.thread].groups++; }

// With -1, also for the copies that are not committed.
inline void await_copies(int pending) {
  Thread &thread = threads[position.thread];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && int(copy->group) + pending < int(thread.groups); ++copy) {
    memcpy(copy->to, copy->data, copy->bytes);
    stamp_destination(*copy, 0);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace sim
