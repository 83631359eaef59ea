// The PTX that only sm_90a has: mbarriers, the bulk copy engine and wgmma. The simulator has its
// own file of this name.
#pragma once
#include <primitives.cuh>

struct alignas(64) TensorMap { unsigned long long opaque[16]; };
struct alignas(8) Barrier { unsigned long long state; };

__device__ __forceinline__ unsigned shared_address(const void *place) {
  return __cvta_generic_to_shared(place);
}

// A barrier for all threads of the cluster. It orders only the starting and the use of mbarriers.
template <int CLUSTER> __device__ __forceinline__ void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if (CLUSTER == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The warpgroup's threads go on with COUNT registers each, which is MORE than they had, or fewer.
template <int COUNT, bool MORE> __device__ __forceinline__ void keep_registers() {
  if (MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

__device__ __forceinline__ void prefetch_map(const TensorMap *map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// A phase ends when `count` threads have arrived, and all the bytes that they expect have landed.
__device__ __forceinline__ void start_barrier(Barrier *barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count)
               : "memory");
}

__device__ __forceinline__ void arrive(Barrier *barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// At the same barrier in another block of the cluster.
__device__ __forceinline__ void arrive_in(Barrier *barrier, int rank) {
  asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
               "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(barrier)), "r"(rank)
               : "memory");
}

__device__ __forceinline__ void arrive_expecting(Barrier *barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

// The phase also waits for all of this thread's `copy_async`.
__device__ __forceinline__ void arrive_after_copies(Barrier *barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
  arrive(barrier);
}

// Waits while the barrier is in a phase of this parity. The first is even.
__device__ __forceinline__ void await_phase(Barrier *barrier, unsigned parity) {
  asm volatile("{ .reg .pred ended; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
               "@!ended bra AGAIN; }" ::"r"(shared_address(barrier)), "r"(parity)
               : "memory");
}

// Must stand between ordinary writes to shared memory, and their reading by wgmma or the engine.
__device__ __forceinline__ void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Both copy to the same place in each block of the cluster, and count the bytes at its barrier.
template <int CLUSTER>
__device__ __forceinline__ void copy_box(void *shared, const TensorMap *map, const int (&corner)[4],
                                         Barrier *barrier) {
#define TVMOPS_COPY_BOX(multicast, mask)                                                            \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
               " [%0], [%1, {%2, %3, %4, %5}], [%6]" mask ";" ::"r"(shared_address(shared)),        \
               "l"(map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]),            \
               "r"(shared_address(barrier)), "h"((unsigned short)((1 << CLUSTER) - 1))              \
               : "memory")
  if (CLUSTER == 1) TVMOPS_COPY_BOX("", "");
  else TVMOPS_COPY_BOX(".multicast::cluster", ", %7");
}

template <int CLUSTER>
__device__ __forceinline__ void copy_bulk(void *shared, const void *global, unsigned bytes,
                                          Barrier *barrier) {
#define TVMOPS_COPY_BULK(multicast, mask)                                                        \
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" multicast     \
               " [%0], [%1], %2, [%3]" mask ";" ::"r"(shared_address(shared)), "l"(global),      \
               "r"(bytes), "r"(shared_address(barrier)), "h"((unsigned short)((1 << CLUSTER) - 1)) \
               : "memory")
  if (CLUSTER == 1) TVMOPS_COPY_BULK("", "");
  else TVMOPS_COPY_BULK(".multicast::cluster", ", %4");
}

// What lies outside the map's extents is left out.
__device__ __forceinline__ void store_box(const TensorMap *map, const int (&corner)[4], const void *shared) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               "cp.async.bulk.commit_group;" ::"l"(map), "r"(corner[0]), "r"(corner[1]),
               "r"(corner[2]), "r"(corner[3]), "r"(shared_address(shared))
               : "memory");
}

// Waits until this thread's stores have read their shared memory.
__device__ __forceinline__ void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// A warpgroup begins, starts products, and commits them as a group. Their registers and their
// shared memory are in use until that is awaited.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING> __device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on these registers across this point. After an await it must
// come before any branch, or the assembler runs the products one at a time.
template <int COUNT> __device__ __forceinline__ void pin(float (&values)[COUNT]) {
#pragma unroll
  for (int n = 0; n < COUNT; n++) asm volatile("" : "+f"(values[n])::"memory");
}
template <int COUNT> __device__ __forceinline__ void pin(unsigned (&values)[COUNT]) {
#pragma unroll
  for (int n = 0; n < COUNT; n++) asm volatile("" : "+r"(values[n])::"memory");
}

// d = a * b, plus d if it `keeps`, for a 64x16 a and a 16xCOLUMNS b. Each is a descriptor of shared
// memory, which is TURNED if it keeps the depth first. Or a is in registers, as for `mma`.
#define TVMOPS_PRODUCT(type, name, COLUMNS, NAMES, TOTALS, a0, a1, a2, a3, a4, a5, a6)              \
  template <bool LEFT_TURNED, bool RIGHT_TURNED>                                                    \
  __device__ __forceinline__ void start_product(type, float (&d)[COLUMNS / 2], unsigned long long a, \
                                                unsigned long long b, bool keeps) {                 \
    asm volatile("{ .reg .pred keeps; setp.ne.b32 keeps, %" #a2 ", 0;"                              \
                 "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." name "." name " {" NAMES   \
                 "}, %" #a0 ", %" #a1 ", keeps, 1, 1, %" #a3 ", %" #a4 "; }"                        \
                 : TOTALS(0)                                                                        \
                 : "l"(a), "l"(b), "r"(int(keeps)), "n"(int(LEFT_TURNED)), "n"(int(RIGHT_TURNED))); \
  }                                                                                                 \
  template <bool RIGHT_TURNED>                                                                      \
  __device__ __forceinline__ void start_product(type, float (&d)[COLUMNS / 2], const unsigned (&a)[4], \
                                                unsigned long long b, bool keeps) {                 \
    asm volatile("{ .reg .pred keeps; setp.ne.b32 keeps, %" #a5 ", 0;"                              \
                 "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." name "." name " {" NAMES   \
                 "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #a4 ", keeps, 1, 1, %" #a6 "; }"  \
                 : TOTALS(0)                                                                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(keeps)),             \
                   "n"(int(RIGHT_TURNED)));                                                         \
  }
#define TVMOPS_PRODUCTS(COLUMNS, COUNT, ...)                                                   \
  TVMOPS_PRODUCT(half, "f16", COLUMNS, TVMOPS_NAMES_##COUNT, TVMOPS_TOTALS_##COUNT, __VA_ARGS__) \
  TVMOPS_PRODUCT(bfloat, "bf16", COLUMNS, TVMOPS_NAMES_##COUNT, TVMOPS_TOTALS_##COUNT, __VA_ARGS__)

#define TVMOPS_TOTALS_4(n) "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3])
#define TVMOPS_TOTALS_16(n) \
  TVMOPS_TOTALS_4(n), TVMOPS_TOTALS_4(n + 4), TVMOPS_TOTALS_4(n + 8), TVMOPS_TOTALS_4(n + 12)
#define TVMOPS_TOTALS_32(n) TVMOPS_TOTALS_16(n), TVMOPS_TOTALS_16(n + 16)
#define TVMOPS_TOTALS_48(n) TVMOPS_TOTALS_32(n), TVMOPS_TOTALS_16(n + 32)
#define TVMOPS_TOTALS_64(n) TVMOPS_TOTALS_32(n), TVMOPS_TOTALS_32(n + 32)
#define TVMOPS_TOTALS_96(n) TVMOPS_TOTALS_64(n), TVMOPS_TOTALS_32(n + 64)
#define TVMOPS_TOTALS_128(n) TVMOPS_TOTALS_64(n), TVMOPS_TOTALS_64(n + 64)
#define TVMOPS_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TVMOPS_NAMES_32 TVMOPS_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TVMOPS_NAMES_48 TVMOPS_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define TVMOPS_NAMES_64 TVMOPS_NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TVMOPS_NAMES_96 TVMOPS_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define TVMOPS_NAMES_128 TVMOPS_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

TVMOPS_PRODUCTS(32, 16, 16, 17, 18, 19, 20, 21, 22)
TVMOPS_PRODUCTS(64, 32, 32, 33, 34, 35, 36, 37, 38)
TVMOPS_PRODUCTS(96, 48, 48, 49, 50, 51, 52, 53, 54)
TVMOPS_PRODUCTS(128, 64, 64, 65, 66, 67, 68, 69, 70)
TVMOPS_PRODUCTS(192, 96, 96, 97, 98, 99, 100, 101, 102)
TVMOPS_PRODUCTS(256, 128, 128, 129, 130, 131, 132, 133, 134)
