// Everything that needs PTX, for sm_80 and later. The simulator has its own file of this name.
// No CUDA header is included, so that NVRTC needs none.
#pragma once

struct half { unsigned short bits; };
struct bfloat { unsigned short bits; };

__device__ __forceinline__ float widen(half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

__device__ __forceinline__ float widen(bfloat x) { return __uint_as_float(unsigned(x.bits) << 16); }

// Both round to the nearest, ties to even, and keep a NaN.
__device__ __forceinline__ half to_half(float x) {
  half y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}

__device__ __forceinline__ bfloat to_bfloat(float x) {
  bfloat y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}

// Two floats, rounded to the type that the first argument names, in one word.
__device__ __forceinline__ unsigned to_pair(half, float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ unsigned to_pair(bfloat, float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Within 2 ulp, in one instruction. A result that would be subnormal is 0.
__device__ __forceinline__ float power_of_two(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The block's shared memory, whose size the launch gives.
__device__ __forceinline__ char *shared_memory() {
  extern __shared__ __align__(1024) char block_memory[];
  return block_memory;
}

// Starts a copy of 4, 8 or 16 aligned bytes. Where `valid` is false it reads nothing and writes
// zeros. The bytes have arrived once the thread has awaited the group that holds the copy.
template <int BYTES>
__device__ __forceinline__ void copy_async(void *shared, const void *global, bool valid) {
  unsigned to = __cvta_generic_to_shared(shared), size = valid ? BYTES : 0;
  if (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "r"(size)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(global), "r"(size),
                 "n"(BYTES)
                 : "memory");
}

// Closes this thread's current group of copies, which may be empty.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's latest groups are still under way.
template <int PENDING> __device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSED>
__device__ __forceinline__ void load_matrices(unsigned (&r)[4], const void *shared) {
  unsigned from = __cvta_generic_to_shared(shared);
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(from)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(from)
                 : "memory");
}

// d += a * b across a warp, for a 16x16 a and a 16x8 b. The first argument only names their type.
#define TVMOPS_MULTIPLY(type, name)                                                               \
  __device__ __forceinline__ void multiply_matrices(type, float (&d)[4], const unsigned (&a)[4], \
                                                    unsigned b0, unsigned b1) {                   \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                            \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                          \
  }
TVMOPS_MULTIPLY(half, "f16")
TVMOPS_MULTIPLY(bfloat, "bf16")
