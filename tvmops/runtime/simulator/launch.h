// The launch under way: where it stands, its clock, and how a fault ends it.
#pragma once
#include <sys/mman.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "abi.h"

namespace sim {

// The values of CUresult.
enum Result {
  SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101,
  INVALID_IMAGE = 200, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500,
  ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719, NOT_SUPPORTED = 801,
  CAPTURE_UNSUPPORTED = 900
};

// The build defines CAPABILITY and MAX_SHARED, for one architecture.
constexpr unsigned MAX_THREADS = 1024, DEFAULT_SHARED = 48 << 10, MAX_CLUSTER = 2;

// When, by which thread and how memory was touched: the clock, four flags, the thread's index.
// The clock ticks at each launch, block and synchronisation, and never goes back.
using Stamp = uint64_t;
constexpr Stamp THREAD = MAX_THREADS - 1, ATOMIC = 1 << 10, IN_FLIGHT = 1 << 11, SPLIT = 1 << 12;
constexpr Stamp BULK = 1 << 13;  // written by the bulk copy engine
inline Stamp now;
inline Stamp tick() { return now += 1 << 14; }

using Continuation = void *[5];

inline Position position;
inline struct {
  const char *name;
  const Kernel *kernel;
  const Image *image;
  const void *arguments;
  const char *stack, *stack_end;  // of the running thread
  Stamp block_start, last_barrier;
  std::vector<Stamp> block_starts;
  Continuation host;
  Result result;
  char report[768];
} launch;

// swapcontext makes a system call at every switch, and these builtins make none.
[[gnu::noipa, noreturn]] inline void jump(Continuation to) { __builtin_longjmp(to, 1); }

// Abandons every fiber, so no frame of one may own anything.
[[noreturn, gnu::cold, gnu::format(printf, 2, 3)]] inline void fault(Result result,
                                                                     const char *format, ...) {
  char what[512];
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  snprintf(launch.report, sizeof launch.report, "%s (kernel %.160s, thread %u, block %u)", what,
           launch.name, position.thread, position.block);
  launch.result = result;
  jump(launch.host);
}

// Zeros that take memory only where they are touched, or null.
inline char *reserve(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  return pages == MAP_FAILED ? nullptr : static_cast<char *>(pages);
}

}  // namespace sim
