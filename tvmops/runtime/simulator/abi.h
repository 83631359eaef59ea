// What a kernel's image and the driver know of each other.
#pragma once

namespace sim {

// Raise it with any change to this file: the driver refuses an image of another version.
constexpr int VERSION = 1;

// Vectors pass in registers, so a kernel's fragments never have their address taken.
typedef unsigned Words __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16)));
typedef unsigned long long Bits;

enum Operation {
  SHUFFLE, SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_XOR, BALLOT, MATCH_ANY, SYNC_WARP,
  // From here on, all 32 lanes must run the very same instruction.
  LOAD_MATRICES, LOAD_TRANSPOSED, MULTIPLY_HALF, MULTIPLY_BFLOAT
};

struct Position { unsigned thread, block, threads, blocks; };

// An image calls the driver through this table, so it binds to no library by name.
// A `site` is the address of the call in the kernel.
struct Hooks {
  const Position *position;
  char *shared;
  void (*read)(const void *, unsigned long bytes);
  void (*write)(const void *, unsigned long bytes);
  void (*atomic)(const void *, unsigned long bytes);
  void (*misaligned)(const void *, unsigned long alignment);
  void (*trap)(const char *what);
  int (*barrier)(int vote, const void *site);
  Bits (*exchange)(Operation, unsigned mask, Bits value, int operand, int width);
  Words (*load_matrices)(Operation, const void *row, const void *site);
  Floats (*multiply)(Operation, Floats d, Words a, unsigned b0, unsigned b1, const void *site);
  void (*copy_async)(void *to, const void *from, int bytes, bool valid);
  void (*commit_copies)();
  void (*await_copies)(int pending);
};

struct Image {
  int version;
  const char *start, *end;  // A kernel may read its own constant tables.
  Hooks hooks;
};

struct Kernel {
  void (*run)(const void *arguments);
  unsigned argument_bytes, max_threads;
};

}  // namespace sim
