// Kernels that the simulator must let pass.
#include "primitives.cuh"
#include "skeleton.cuh"

template <class X, class Y = X> struct Arguments { const X *x; Y *y; };
#define AT (blockIdx.x * blockDim.x + threadIdx.x)

extern "C" __global__ void __launch_bounds__(1024, 1) sum_rows(Arguments<double> a) {
  double total = block_sum(a.x[AT]);
  if (threadIdx.x == 0) a.y[blockIdx.x] = total;
}

extern "C" __global__ void __launch_bounds__(64, 1) lanes(Arguments<long long> a) {
  long long x = a.x[AT], *y = a.y + 12 * AT;
  y[0] = __shfl_sync(~0u, x, 11, 8);
  y[1] = __shfl_up_sync(~0u, x, 3, 16);
  y[2] = __shfl_down_sync(~0u, int(x), 5, 8);
  y[3] = __shfl_xor_sync(~0u, x, 9);
  y[4] = __ballot_sync(~0u, x & 4);
  y[5] = __match_any_sync(~0u, x & 3);
  y[6] = __syncthreads_or(threadIdx.x == 63) != 0;
  y[7] = __syncthreads_or(0);
  y[8] = threadIdx.x % 2 ? __shfl_sync(0xaaaaaaaa, x, 1) : __shfl_sync(0x55555555, x, 2);
  y[9] = __popc(x) * 100 + __ffs(x);
  y[10] = __umulhi(x, 0x9e3779b9);
  y[11] = __umul64hi(x, 0x9e3779b97f4a7c15);
}

extern "C" __global__ void __launch_bounds__(64, 1) swap_in_half_warps(Arguments<float> a) {
  float *s = (float *)shared_memory();
  s[threadIdx.x] = a.x[AT];
  __syncwarp(threadIdx.x & 16 ? 0xffff0000 : 0xffff);
  float other = s[threadIdx.x ^ 15];
  __syncwarp();
  s[threadIdx.x ^ 31] = other;
  __syncwarp();
  a.y[AT] = s[threadIdx.x];
}

// An optimiser would like to give each side of the branch a barrier of its own.
extern "C" __global__ void __launch_bounds__(64, 1) branch_around_barrier(Arguments<float> a) {
  float *s = (float *)shared_memory();
  bool low = threadIdx.x < 7;
  if (low) s[threadIdx.x] = a.x[threadIdx.x];
  __syncthreads();
  if (low) a.y[threadIdx.x] = s[6 - threadIdx.x];
}

extern "C" __global__ void __launch_bounds__(64, 1) count(Arguments<int> a) {
  atomicAdd(a.y, a.x[AT]), atomicMin(a.y + 1, a.x[AT]), atomicMax(a.y + 2, a.x[AT]);
}

// Neighbours write the two halves of one word.
extern "C" __global__ void __launch_bounds__(256, 1) narrow(Arguments<float, half> a) {
  a.y[AT] = to_half(a.x[AT]);
  ((bfloat *)a.y)[gridDim.x * blockDim.x + AT] = to_bfloat(a.x[AT]);
}

extern "C" __global__ void __launch_bounds__(256, 1) widen_all(Arguments<half, float> a) {
  a.y[AT] = widen(a.x[AT]);
}

extern "C" __global__ void __launch_bounds__(32, 1) fresh_shared(Arguments<int> a) {
  int *s = (int *)shared_memory() + *a.x;
  a.y[AT] = s[threadIdx.x];
  s[threadIdx.x] = 0;
}

template <class T> __device__ __noinline__ void functions(T x, T *y) {
  const T values[] = {
      exp(x), exp2(x), expm1(x), log(x), log2(x), log10(x), log1p(x), sqrt(x), cbrt(x), sin(x),
      cos(x), tan(x), asin(x), acos(x), atan(x), sinh(x), cosh(x), tanh(x), asinh(x), acosh(x + 1),
      atanh(x), floor(x), ceil(x), trunc(x), rint(x), nearbyint(x), round(x), fabs(-x), rsqrt(x),
      erf(x), erfc(x), lgamma(x), tgamma(x), pow(x, x), atan2(x, T(2)), hypot(x, T(2)),
      fmod(T(2), x), fma(x, x, x), fmin(x, T(.5)), fmax(x, T(.5)), copysign(x, T(-1))};
  for (T value : values) *y++ = value;
}
extern "C" __global__ void __launch_bounds__(32, 1) math_float32(Arguments<float> a) {
  functions(a.x[AT], a.y + 41 * AT);
}
extern "C" __global__ void __launch_bounds__(32, 1) math_float64(Arguments<double> a) {
  functions(a.x[AT], a.y + 41 * AT);
}
