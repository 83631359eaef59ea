// What a kernel's image and the driver know of each other.
#pragma once

namespace sim {

// Raise it with any change to this file: the driver refuses an image of another version.
constexpr int VERSION = 2;

// Vectors pass in registers, so a kernel's fragments never have their address taken.
typedef unsigned Words __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16)));
typedef unsigned long long Bits;

enum Operation {
  SHUFFLE, SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_XOR, BALLOT, MATCH_ANY, SYNC_WARP,
  // From here on, all 32 lanes must run the very same instruction.
  LOAD_MATRICES, LOAD_TRANSPOSED, MULTIPLY_HALF, MULTIPLY_BFLOAT, START_PRODUCT, AWAIT_PRODUCTS
};

// The blocks of a cluster run as one, whose `threads` and shared memory are theirs in a row.
struct Position { unsigned thread, block, threads, blocks, cluster, shared_stride; };

// One thread's part in a wgmma. Its left operand is in `registers` if `left` is 0.
struct Product {
  float *totals;
  int columns;
  Bits left, right;
  unsigned registers[4];
  bool bfloat, left_turned, right_turned, keeps;
};

// A `rank` or a mask of `ranks` names blocks of the cluster. With -1 or 0, it is the thread's own.
struct HopperHooks {
  void (*start_barrier)(void *barrier, unsigned count);
  void (*arrive)(void *barrier, int rank, unsigned bytes);
  void (*await_phase)(void *barrier, unsigned parity);
  void (*include_copies)();
  void (*publish_shared)();
  void (*copy_box)(void *to, const void *map, const int *corner, void *barrier, unsigned ranks);
  void (*copy_bulk)(void *to, const void *from, unsigned bytes, void *barrier, unsigned ranks);
  void (*store_box)(const void *map, const int *corner, const void *from);
  void (*await_stores)();
  void (*begin_products)();
  void (*start_product)(const Product &, const void *site);
  void (*commit_products)();
  void (*await_products)(int pending, const void *site);
};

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
  HopperHooks hopper;
};

struct Image {
  int version;
  const char *start, *end;  // A kernel may read its own constant tables.
  Hooks hooks;
};

struct Kernel {
  void (*run)(const void *arguments);
  unsigned argument_bytes, max_threads, cluster;
};

}  // namespace sim
