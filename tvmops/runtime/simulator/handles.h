// What the driver's functions share: their handles, the current context, and how they refuse.
#pragma once
#include <functional>
#include <mutex>
#include <set>
#include <string>

#include "allocations.h"

namespace sim {

constexpr int DEVICES = 2;

struct Module {
  void *library;
  const Image *image;
  int device;
};

struct Function {
  const Module *module;
  const Kernel *kernel;
  std::string name;
  unsigned max_shared;
};

inline std::mutex lock;
inline bool initialized;
inline char contexts[DEVICES];
// A handle is a number that is never used twice, so a stale one is refused.
inline uintptr_t handles;
inline std::map<uintptr_t, Module> modules;
inline std::map<uintptr_t, Function> functions;
inline std::set<uintptr_t> events;

inline thread_local std::vector<int> pushed_devices;
inline thread_local Result last_result;
inline thread_local char last_report[1024];

[[gnu::format(printf, 2, 3)]] inline Result refuse(Result result, const char *format, ...) {
  int used = snprintf(last_report, sizeof last_report, "CUDA simulation: ");
  va_list values;
  va_start(values, format);
  vsnprintf(last_report + used, sizeof last_report - used, format, values);
  va_end(values);
  return last_result = result;
}

// The real driver insists on both, so host code that forgets one must fail here too.
#define ENTER()                            \
  std::lock_guard<std::mutex> guard(lock); \
  if (!initialized) return refuse(NOT_INITIALIZED, "%s was called before cuInit", __func__)
#define ENTER_CONTEXT() \
  ENTER();              \
  if (pushed_devices.empty()) return refuse(INVALID_CONTEXT, "%s needs a current context", __func__)
#define NEED_DEVICE(device) \
  if (unsigned(device) >= DEVICES) return refuse(INVALID_DEVICE, "there is no device %d", device)
#define NEED_HANDLE(table, handle) \
  if (!table.count(handle)) return refuse(INVALID_HANDLE, "%s got none of the " #table, __func__)
#define NEED_MEMORY(start, bytes)                                                                 \
  if (bytes && !allocation_of(start, bytes))                                                      \
    return refuse(INVALID_VALUE, "overrun: %s of %zu bytes at %p is not inside one allocation",   \
                  __func__, size_t(bytes), static_cast<const void *>(start));                     \
  if (bytes && allocation_of(start, bytes)->device != pushed_devices.back())                      \
  return refuse(INVALID_VALUE, "%s got the memory of another device", __func__)

}  // namespace sim
