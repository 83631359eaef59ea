// The simulator's side of the CUDA templates' hopper.cuh, which says what each of these does.
#pragma once
#include <primitives.cuh>

struct TensorMap { unsigned long long opaque[16]; };
struct alignas(8) Barrier { unsigned long long state; };

__forceinline__ unsigned shared_address(const void *place) {
  return static_cast<const char *>(place) - sim::shared_block();
}
template <int CLUSTER> __forceinline__ void sync_cluster() { __syncthreads(); }
template <int COUNT, bool MORE> __forceinline__ void keep_registers() {}
__forceinline__ void prefetch_map(const TensorMap *) {}

__forceinline__ void start_barrier(Barrier *barrier, int count) { sim::hopper().start_barrier(barrier, count); }
__forceinline__ void arrive(Barrier *barrier) { sim::hopper().arrive(barrier, -1, 0); }
__forceinline__ void arrive_in(Barrier *barrier, int rank) { sim::hopper().arrive(barrier, rank, 0); }
__forceinline__ void arrive_expecting(Barrier *barrier, unsigned bytes) {
  sim::hopper().arrive(barrier, -1, bytes);
}
__forceinline__ void arrive_after_copies(Barrier *barrier) { sim::hopper().include_copies(), arrive(barrier); }
__forceinline__ void await_phase(Barrier *barrier, unsigned parity) { sim::hopper().await_phase(barrier, parity); }
__forceinline__ void publish_shared() { sim::hopper().publish_shared(); }

template <int CLUSTER>
__forceinline__ void copy_box(void *shared, const TensorMap *map, const int (&corner)[4], Barrier *barrier) {
  sim::hopper().copy_box(shared, map, corner, barrier, CLUSTER > 1 ? (1 << CLUSTER) - 1 : 0);
}
template <int CLUSTER>
__forceinline__ void copy_bulk(void *shared, const void *global, unsigned bytes, Barrier *barrier) {
  sim::hopper().copy_bulk(shared, global, bytes, barrier, CLUSTER > 1 ? (1 << CLUSTER) - 1 : 0);
}
__forceinline__ void store_box(const TensorMap *map, const int (&corner)[4], const void *shared) {
  sim::hopper().store_box(map, corner, shared);
}
__forceinline__ void await_stores() { sim::hopper().await_stores(); }

__forceinline__ void begin_products() { sim::hopper().begin_products(); }
__forceinline__ void commit_products() { sim::hopper().commit_products(); }
template <int PENDING> __forceinline__ void await_products() { sim::await_products(PENDING); }
template <class T, int COUNT> __forceinline__ void pin(T (&)[COUNT]) {}

constexpr bool is_bfloat(half) { return false; }
constexpr bool is_bfloat(bfloat) { return true; }

// The bit that no field has tells a descriptor from none.
template <bool LEFT_TURNED, bool RIGHT_TURNED, class T, int COUNT>
__forceinline__ void start_product(T type, float (&d)[COUNT], sim::Bits a, sim::Bits b, bool keeps) {
  sim::start_product({d, 2 * COUNT, a | 1 << 15, b, {}, is_bfloat(type), LEFT_TURNED, RIGHT_TURNED, keeps});
}
template <bool RIGHT_TURNED, class T, int COUNT>
__forceinline__ void start_product(T type, float (&d)[COUNT], const unsigned (&a)[4], sim::Bits b, bool keeps) {
  sim::start_product(
      {d, 2 * COUNT, 0, b, {a[0], a[1], a[2], a[3]}, is_bfloat(type), false, RIGHT_TURNED, keeps});
}
