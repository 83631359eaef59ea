// CUDA's mathematical functions and intrinsics, on the host's libm. No system header is read.
#pragma once

#define TVMOPS_SIM_INLINE inline __attribute__((always_inline))

#define TVMOPS_SIM_LIBM(name, of_doubles, of_floats, ...) \
  extern "C" [[gnu::const]] double name of_doubles;       \
  extern "C" [[gnu::const]] float name##f of_floats;      \
  TVMOPS_SIM_INLINE float name of_floats { return name##f(__VA_ARGS__); }
#define UNARY(name) TVMOPS_SIM_LIBM(name, (double), (float x), x)
#define BINARY(name) TVMOPS_SIM_LIBM(name, (double, double), (float x, float y), x, y)
UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sqrt) UNARY(cbrt) UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(tgamma)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(nearbyint) UNARY(round) UNARY(fabs)
BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(fmod) BINARY(remainder) BINARY(copysign)
BINARY(fmin) BINARY(fmax) BINARY(nextafter)
TVMOPS_SIM_LIBM(fma, (double, double, double), (float x, float y, float z), x, y, z)
TVMOPS_SIM_LIBM(ldexp, (double, int), (float x, int n), x, n)
#undef UNARY
#undef BINARY

TVMOPS_SIM_INLINE double rsqrt(double x) { return 1 / sqrt(x); }
TVMOPS_SIM_INLINE float rsqrtf(float x) { return 1 / sqrt(double(x)); }
TVMOPS_SIM_INLINE float rsqrt(float x) { return rsqrtf(x); }

// Kernels are built without contraction, so each of these rounds once.
#define FLOATING(T, letter)                                                    \
  TVMOPS_SIM_INLINE T __##letter##add_rn(T x, T y) { return x + y; }           \
  TVMOPS_SIM_INLINE T __##letter##sub_rn(T x, T y) { return x - y; }           \
  TVMOPS_SIM_INLINE T __##letter##mul_rn(T x, T y) { return x * y; }           \
  TVMOPS_SIM_INLINE T __##letter##div_rn(T x, T y) { return x / y; }           \
  TVMOPS_SIM_INLINE T __##letter##sqrt_rn(T x) { return sqrt(x); }             \
  TVMOPS_SIM_INLINE T min(T x, T y) { return fmin(x, y); }                     \
  TVMOPS_SIM_INLINE T max(T x, T y) { return fmax(x, y); }                     \
  TVMOPS_SIM_INLINE T abs(T x) { return fabs(x); }                             \
  TVMOPS_SIM_INLINE bool isnan(T x) { return x != x; }                         \
  TVMOPS_SIM_INLINE bool isinf(T x) { return __builtin_isinf(x); }             \
  TVMOPS_SIM_INLINE bool isfinite(T x) { return __builtin_isfinite(x); }       \
  TVMOPS_SIM_INLINE bool signbit(T x) { return __builtin_signbit(x); }
FLOATING(float, f) FLOATING(double, d)
#undef FLOATING
TVMOPS_SIM_INLINE float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
TVMOPS_SIM_INLINE double __fma_rn(double x, double y, double z) { return fma(x, y, z); }

#define ORDERED(Result, X, Y)                                                         \
  TVMOPS_SIM_INLINE Result min(X x, Y y) { return (Result)x < (Result)y ? x : y; }    \
  TVMOPS_SIM_INLINE Result max(X x, Y y) { return (Result)x > (Result)y ? x : y; }
#define INTEGER(T)                                                                    \
  ORDERED(T, T, T) ORDERED(unsigned T, unsigned T, unsigned T)                        \
  ORDERED(unsigned T, T, unsigned T) ORDERED(unsigned T, unsigned T, T)               \
  TVMOPS_SIM_INLINE T abs(T x) { return x < 0 ? -x : x; }
INTEGER(int) INTEGER(long) INTEGER(long long)
#undef INTEGER
#undef ORDERED

#define CAST(name, To, From) TVMOPS_SIM_INLINE To name(From x) { return __builtin_bit_cast(To, x); }
CAST(__float_as_uint, unsigned, float) CAST(__uint_as_float, float, unsigned)
CAST(__float_as_int, int, float) CAST(__int_as_float, float, int)
CAST(__double_as_longlong, long long, double) CAST(__longlong_as_double, double, long long)
#undef CAST
TVMOPS_SIM_INLINE int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
TVMOPS_SIM_INLINE int __double2loint(double x) { return __double_as_longlong(x); }
TVMOPS_SIM_INLINE double __hiloint2double(int high, int low) {
  return __longlong_as_double((unsigned long long)high << 32 | unsigned(low));
}

TVMOPS_SIM_INLINE int __popc(unsigned x) { return __builtin_popcount(x); }
TVMOPS_SIM_INLINE int __popcll(unsigned long long x) { return __popc(x) + __popc(x >> 32); }
TVMOPS_SIM_INLINE int __ffs(int x) { return __builtin_ffs(x); }
TVMOPS_SIM_INLINE int __ffsll(long long x) { return __builtin_ffsll(x); }
TVMOPS_SIM_INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
TVMOPS_SIM_INLINE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
TVMOPS_SIM_INLINE unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
TVMOPS_SIM_INLINE unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return (unsigned __int128)x * y >> 64;
}

template <class T> TVMOPS_SIM_INLINE T __ldg(const T *address) { return *address; }
