// Buffers in shared memory that a producer warpgroup fills and consumer warpgroups empty, and the
// layout in which both the bulk copy engine and wgmma take them.
#pragma once
#include <hopper.cuh>
#include <panels.cuh>

constexpr int WARPGROUP = 4 * WARP;

// Where a thread stands in the ring. The blocks of a cluster fill each other's buffers, so a buffer
// is empty only when it is so in all of them.
template <int STAGES, int CLUSTER = 1> struct Ring {
  Barrier *barriers;  // STAGES that say "full", then as many that say "empty"
  int stage = 0;
  unsigned parity = 0;

  __device__ __forceinline__ void start(int fillers, int consumer_warps) const {
    for (int n = 0; n < STAGES; n++) {
      start_barrier(barriers + n, fillers);
      start_barrier(barriers + STAGES + n, consumer_warps * CLUSTER);
    }
  }
  __device__ __forceinline__ Barrier *full() const { return barriers + stage; }
  __device__ __forceinline__ void await_full() const { await_phase(full(), parity); }
  // Waits for nothing new. Its loop keeps the assembler from moving an await above the work before.
  __device__ __forceinline__ void hold_back() const { await_full(); }
  __device__ __forceinline__ void await_empty() const { await_phase(full() + STAGES, parity ^ 1); }
  __device__ __forceinline__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  // By a whole warp, which has done with that buffer.
  __device__ __forceinline__ void release(int used) const {
    if (threadIdx.x % WARP >= CLUSTER) return;
    if (CLUSTER == 1) arrive(barriers + STAGES + used);
    else arrive_in(barriers + STAGES + used, threadIdx.x % WARP);
  }
};

// The compiler can see that a warp's lanes agree on this, so it keeps addresses in uniform registers.
__device__ __forceinline__ int own_warp() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); }

// The producer hands the registers that it does not need to the consumers.
template <class W, bool CONSUMES> __device__ __forceinline__ void share_registers() {
  constexpr int GROUPS = W::THREADS / WARPGROUP, ALL = 512 / GROUPS / 8 * 8 * GROUPS;
  constexpr int FEW = W::FETCHES ? 88 : GROUPS > 3 ? 32 : 40, MANY = (ALL - FEW) / (GROUPS - 1) / 8 * 8;
  if constexpr (GROUPS > 2) keep_registers<CONSUMES ? MANY : FEW, CONSUMES>();
}

// How wgmma finds an operand: its address, the two strides of its squares, and its swizzle.
__device__ __forceinline__ uint64 descriptor(const void *start, int leading, int stride, bool swizzled) {
  return (shared_address(start) & 0x3ffff) >> 4 | leading >> 4 << 16 | uint64(stride >> 4) << 32 |
         uint64(swizzled) << 62;
}

// Strips of lines of 128 bytes, whose 16-byte pieces trade places by the line's number among eight.
// It starts on a multiple of 1,024 bytes.
template <class T, int SIDE_, int DEPTH_, bool DEEP> struct Swizzled {
  static constexpr bool TURNED = !DEEP;
  static constexpr int SIDE = SIDE_, DEPTH = DEPTH_, SIZE = SIDE * DEPTH, BYTES = SIZE * sizeof(T);
  static constexpr int RUN = 128 / sizeof(T), LINES = DEEP ? SIDE : DEPTH, STRIPS = SIZE / LINES / RUN;

  static __device__ __forceinline__ int at(unsigned side, unsigned depth) {
    const unsigned line = DEEP ? side : depth, along = DEEP ? depth : side;
    return (along / RUN * LINES + line) * RUN + (along % RUN ^ line % 8 * (RUN / 8));
  }

  static __device__ __forceinline__ uint64 describe(const T *panel) {
    return descriptor(panel, DEEP ? 16 : LINES * 128, 1024, true);
  }

  // What to add to that, to start at a multiple of 64 sides and of 16 depths.
  static __device__ __forceinline__ unsigned skip(int side, int depth) {
    return at(side, depth) * sizeof(T) >> 4;
  }

  // Each block of a cluster copies its share of the lines for all. `corner` has the batch's place.
  template <int CLUSTER = 1>
  static __device__ __forceinline__ void copy(T *panel, const TensorMap *map, int (&corner)[4], int side,
                                              int depth, Barrier *barrier) {
    const int first = blockIdx.x % CLUSTER * (LINES / CLUSTER);
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++) {
      corner[0] = (DEEP ? depth : side) + strip * RUN, corner[1] = (DEEP ? side : depth) + first;
      copy_box<CLUSTER>(panel + (strip * LINES + first) * RUN, map, corner, barrier);
    }
  }
};
