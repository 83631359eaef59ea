// The element types by their NumPy names, and accesses of several elements at once.
#pragma once
#include <primitives.cuh>

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using float16 = half;
using bfloat16 = bfloat;
using float32 = float;
using float64 = double;
using flag = unsigned char;  // a stored bool, which any byte but 0 makes true

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

template <class To, class From> __device__ __forceinline__ To bits_as(From value) {
  union { From from; To to; } both{value};
  return both.to;
}

template <class T> __device__ __forceinline__ T least(T a, T b) { return a < b ? a : b; }

// Kernels are compiled without contraction, so a sum of products asks for it.
template <class T> __device__ __forceinline__ T multiply_add(T a, T b, T c) { return a * b + c; }
__device__ __forceinline__ float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
__device__ __forceinline__ double multiply_add(double a, double b, double c) { return fma(a, b, c); }

template <class T> __device__ __forceinline__ int count_ones(T value) {
  uint64 bits = uint64(value) & ~0ull >> (64 - 8 * sizeof(T));
  return __popc(uint32(bits)) + __popc(uint32(bits >> 32));
}

template <class T, int LANES> struct alignas(sizeof(T) * LANES) Vector { T at[LANES]; };

// Whole words, because a vector of narrower elements would move in several accesses.
template <class T, int LANES, bool = sizeof(T) < 4 && sizeof(T) * LANES >= 4> struct Words {
  using Type = Vector<T, LANES>;
};
template <class T, int LANES> struct Words<T, LANES, true> {
  using Type = Vector<uint32, sizeof(T) * LANES / 4>;
};

template <int LANES, class T> __device__ __forceinline__ Vector<T, LANES> load(const T *from) {
  if constexpr (sizeof(T) < 4)
    return bits_as<Vector<T, LANES>>(*(const typename Words<T, LANES>::Type *)from);
  else
    return *(const Vector<T, LANES> *)from;
}

template <class T, class... Values> __device__ __forceinline__ void store(T *to, Values... values) {
  using Moved = typename Words<T, sizeof...(Values)>::Type;
  *(Moved *)to = bits_as<Moved>(Vector<T, sizeof...(Values)>{{T(values)...}});
}
