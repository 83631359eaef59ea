// The names that TVM's CUDA code takes from NVIDIA's headers, which NVRTC and the simulator lack.
#pragma once
#include <scalars.cuh>

#define CUDART_INF_F bits_as<float>(0x7f800000u)
#define CUDART_NAN_F bits_as<float>(0x7fffffffu)
#define CUDART_INF bits_as<double>(0x7ff0000000000000ull)
#define CUDART_NAN bits_as<double>(0x7ff8000000000000ull)
#define STOCK_INLINE __device__ __forceinline__

namespace stock {
using uchar = uint8;
using ushort = uint16;
using uint = uint32;
using int8_t = int8;
using int16_t = int16;
using int32_t = int32;
using int64_t = int64;
using uint8_t = uint8;
using uint16_t = uint16;
using uint32_t = uint32;
using uint64_t = uint64;

STOCK_INLINE void narrow(float x, ::half &to) { to = to_half(x); }
STOCK_INLINE void narrow(float x, ::bfloat &to) { to = to_bfloat(x); }

// Each operation computes in float and rounds once, which gives the bits of the 16-bit one.
template <class Stored> struct Narrow {
  Stored stored;
  Narrow() = default;
  template <class T> STOCK_INLINE Narrow(T value) { narrow(float(value), stored); }
  STOCK_INLINE operator float() const { return widen(stored); }
  friend STOCK_INLINE Narrow operator+(Narrow a, Narrow b) { return float(a) + float(b); }
  friend STOCK_INLINE Narrow operator-(Narrow a, Narrow b) { return float(a) - float(b); }
  friend STOCK_INLINE Narrow operator*(Narrow a, Narrow b) { return float(a) * float(b); }
  friend STOCK_INLINE Narrow operator/(Narrow a, Narrow b) { return float(a) / float(b); }
  friend STOCK_INLINE Narrow max(Narrow a, Narrow b) { return fmaxf(a, b); }
  friend STOCK_INLINE Narrow min(Narrow a, Narrow b) { return fminf(a, b); }
  friend STOCK_INLINE Narrow __habs(Narrow a) { return fabsf(a); }
  friend STOCK_INLINE Narrow hpow(Narrow a, Narrow b) { return powf(a, b); }
#define STOCK_FUNCTION(name) friend STOCK_INLINE Narrow h##name(Narrow a) { return name##f(a); }
  STOCK_FUNCTION(exp) STOCK_FUNCTION(exp2) STOCK_FUNCTION(exp10) STOCK_FUNCTION(log)
  STOCK_FUNCTION(log2) STOCK_FUNCTION(log10) STOCK_FUNCTION(sqrt) STOCK_FUNCTION(erf)
  STOCK_FUNCTION(sin) STOCK_FUNCTION(cos) STOCK_FUNCTION(tan) STOCK_FUNCTION(atan)
  STOCK_FUNCTION(sinh) STOCK_FUNCTION(cosh) STOCK_FUNCTION(tanh) STOCK_FUNCTION(floor)
  STOCK_FUNCTION(ceil) STOCK_FUNCTION(trunc) STOCK_FUNCTION(rint) STOCK_FUNCTION(nearbyint)
};
using half = Narrow<::half>;
using __half = half;
using nv_bfloat16 = Narrow<::bfloat>;
using __nv_bfloat16 = nv_bfloat16;

STOCK_INLINE half __float2half_rn(float x) { return x; }
STOCK_INLINE nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
template <class T> STOCK_INLINE uint packed(T x, T y) { return x.stored.bits | uint(y.stored.bits) << 16; }
STOCK_INLINE uint __pack_half2(half x, half y) { return packed(x, y); }
STOCK_INLINE uint __pack_nv_bfloat162(nv_bfloat16 x, nv_bfloat16 y) { return packed(x, y); }

#define STOCK_VECTORS(name, T)                                                  \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct name##3 { T x, y, z; };                                                \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  STOCK_INLINE name##1 make_##name##1(T x) { return {x}; }                      \
  STOCK_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; }              \
  STOCK_INLINE name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }      \
  STOCK_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
STOCK_VECTORS(char, int8)
STOCK_VECTORS(uchar, uint8)
STOCK_VECTORS(short, int16)
STOCK_VECTORS(ushort, uint16)
STOCK_VECTORS(int, int32)
STOCK_VECTORS(uint, uint32)
STOCK_VECTORS(longlong, int64)
STOCK_VECTORS(ulonglong, uint64)
STOCK_VECTORS(half, half)
STOCK_VECTORS(nv_bfloat16, nv_bfloat16)
STOCK_VECTORS(float, float)
STOCK_VECTORS(double, double)
}  // namespace stock
