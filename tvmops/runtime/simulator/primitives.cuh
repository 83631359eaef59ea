// The simulator's side of the CUDA templates' primitives.cuh, which says what each of these does.
#pragma once

struct half { unsigned short bits; };
struct bfloat { unsigned short bits; };

__forceinline__ float widen(half x) { return sim::widen_half(x.bits); }
__forceinline__ float widen(bfloat x) { return __uint_as_float(unsigned(x.bits) << 16); }
__forceinline__ half to_half(float x) { return {sim::narrow_to_half(x)}; }
__forceinline__ bfloat to_bfloat(float x) { return {sim::narrow_to_bfloat(x)}; }

__forceinline__ unsigned to_pair(half, float low, float high) {
  return to_half(low).bits | unsigned(to_half(high).bits) << 16;
}
__forceinline__ unsigned to_pair(bfloat, float low, float high) {
  return to_bfloat(low).bits | unsigned(to_bfloat(high).bits) << 16;
}
__forceinline__ float power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }

__forceinline__ char *shared_memory() { return sim::shared_block(); }

template <int BYTES> __forceinline__ void copy_async(void *shared, const void *global, bool valid) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "cp.async copies 4, 8 or 16 bytes");
  sim::copy_async(shared, global, BYTES, valid);
}
__forceinline__ void commit_copies() { sim::commit_copies(); }
template <int PENDING> __forceinline__ void await_copies() { sim::await_copies(PENDING); }

// These touch registers only, and stand in unrolled loops: checks would only slow the build.
#define TVMOPS_SIM_UNCHECKED __attribute__((no_sanitize("undefined"))) __forceinline__

template <bool TRANSPOSED>
TVMOPS_SIM_UNCHECKED void load_matrices(unsigned (&r)[4], const void *shared) {
  sim::Words words = sim::load_matrices(TRANSPOSED ? sim::LOAD_TRANSPOSED : sim::LOAD_MATRICES, shared);
  r[0] = words[0], r[1] = words[1], r[2] = words[2], r[3] = words[3];
}

#define TVMOPS_MULTIPLY(type, operation)                                                     \
  TVMOPS_SIM_UNCHECKED void multiply_matrices(type, float (&d)[4], const unsigned (&a)[4],   \
                                              unsigned b0, unsigned b1) {                    \
    sim::Floats sums = sim::multiply(sim::operation, sim::Floats{d[0], d[1], d[2], d[3]},    \
                                     sim::Words{a[0], a[1], a[2], a[3]}, b0, b1);            \
    d[0] = sums[0], d[1] = sums[1], d[2] = sums[2], d[3] = sums[3];                          \
  }
TVMOPS_MULTIPLY(half, MULTIPLY_HALF)
TVMOPS_MULTIPLY(bfloat, MULTIPLY_BFLOAT)
