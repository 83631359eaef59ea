// Kernels with one fault each. Two blocks of 64 threads run them, with 256 bytes of shared memory
// and 128 floats in x and in y.
#include "primitives.cuh"
#include "skeleton.cuh"

struct Arguments { float *x, *y; };
struct alignas(16) Four { float v[4]; };
struct alignas(8) Two { float v[2]; };
#define T threadIdx.x
#define AT (blockIdx.x * 64 + T)
#define S ((float *)shared_memory())

extern "C" __global__ void __launch_bounds__(64, 1) copy(Arguments a) { a.y[AT] = a.x[AT]; }

extern "C" __global__ void __launch_bounds__(64, 1) shared_read_after_write(Arguments a) {
  S[T] = a.x[AT];
  __syncwarp();
  a.y[AT] = S[T % 32];
}
extern "C" __global__ void __launch_bounds__(64, 1) shared_write_after_read(Arguments a) {
  a.y[AT] = S[63];
  S[T] = 1;
}
extern "C" __global__ void __launch_bounds__(64, 1) shared_writes(Arguments a) { S[T / 2] = T; }
extern "C" __global__ void __launch_bounds__(64, 1) part_of_a_word(Arguments a) {
  if (T == 0) S[1] = 1;
  if (T == 1) ((half *)a.y)[AT] = ((half *)S)[3];
}
extern "C" __global__ void __launch_bounds__(64, 1) shuffle_as_fence(Arguments a) {
  S[T] = a.x[AT];
  a.y[AT] = S[__shfl_xor_sync(~0u, T, 1)];
}
extern "C" __global__ void __launch_bounds__(64, 1) other_half_warp(Arguments a) {
  S[T] = a.x[AT];
  __syncwarp(T & 16 ? 0xffff0000 : 0xffff);
  a.y[AT] = S[T ^ 16];
}
extern "C" __global__ void __launch_bounds__(64, 1) blocks_write(Arguments a) { a.y[T] = AT; }
extern "C" __global__ void __launch_bounds__(64, 1) block_overwrites_input(Arguments a) {
  a.y[AT] = a.x[0];
  __syncthreads();
  if (AT == 64) a.x[0] = 1;
}
extern "C" __global__ void __launch_bounds__(64, 1) read_beside_atomics(Arguments a) {
  atomicAdd((int *)a.x, 1);
  __syncthreads();
  if (AT == 64) a.y[0] = a.x[0];
}

extern "C" __global__ void __launch_bounds__(64, 1) past_input(Arguments a) { a.y[AT] = a.x[AT + 1]; }
extern "C" __global__ void __launch_bounds__(64, 1) before_output(Arguments a) { (a.y - 1)[AT] = 1; }
extern "C" __global__ void __launch_bounds__(64, 1) past_shared(Arguments a) { S[T + 1] = 1; }
extern "C" __global__ void __launch_bounds__(64, 1) past_local(Arguments a) {
  float local[4] = {};
  local[T] = 1;
  a.y[AT] = local[T / 2];
}
extern "C" __global__ void __launch_bounds__(64, 1) copy_past_input(Arguments a) {
  copy_async<4>(S + T, a.x + AT + 1, true);
}

extern "C" __global__ void __launch_bounds__(64, 1) misaligned_load(Arguments a) {
  Four four = *(Four *)(a.x + 2);
  a.y[AT] = four.v[0];
}
extern "C" __global__ void __launch_bounds__(64, 1) misaligned_store(Arguments a) {
  *(Two *)(S + 1) = Two{{1, 2}};
}
extern "C" __global__ void __launch_bounds__(64, 1) misaligned_copy(Arguments a) {
  copy_async<16>(S, a.x + 2, true);
}
extern "C" __global__ void __launch_bounds__(64, 1) misaligned_matrix(Arguments a) {
  unsigned r[4];
  load_matrices<false>(r, S + 2);
}
extern "C" __global__ void __launch_bounds__(64, 1) matrix_from_global(Arguments a) {
  unsigned r[4];
  load_matrices<false>(r, a.x);
}
extern "C" __global__ void __launch_bounds__(64, 1) uncommitted_copy(Arguments a) {
  copy_async<4>(S + T, a.x + AT, true);
  await_copies<0>();
  a.y[AT] = S[T];
}

extern "C" __global__ void __launch_bounds__(64, 1) two_barriers(Arguments a) {
  if (T < 32) a.y[AT] = block_sum(a.x[AT]);
  else a.y[AT] = block_sum(a.x[AT - 1]);
}
extern "C" __global__ void __launch_bounds__(64, 1) early_exit(Arguments a) {
  if (T == 40) return;
  __syncthreads();
}
extern "C" __global__ void __launch_bounds__(64, 1) lonely_shuffle(Arguments a) {
  if (T < 20) a.y[AT] = __shfl_down_sync(~0u, a.x[AT], 1);
}
extern "C" __global__ void __launch_bounds__(64, 1) outside_mask(Arguments a) { __syncwarp(0xffff); }
extern "C" __global__ void __launch_bounds__(64, 1) two_matrix_loads(Arguments a) {
  unsigned r[4];
  if (T < 16) load_matrices<false>(r, S);
  else load_matrices<false>(r, S + 4);
}
extern "C" __global__ void __launch_bounds__(64, 1) division(Arguments a) { a.y[AT] = 5 / T; }

// g++ places no hook on a struct that a call takes or returns, so these calls must be inlined.
template <class V> __device__ V mapped(V x) {
  for (float &v : x.v) v = expf(v) + logf(v) + sinf(v);
  return x;
}
extern "C" __global__ void __launch_bounds__(64, 1) vector_argument(Arguments a) {
  Four four = mapped(((const Four *)a.x)[T]);
  if (AT == 0) a.y[0] = four.v[0] + mapped(four).v[3];
  else a.y[AT] = four.v[1];
}
extern "C" __global__ void __launch_bounds__(64, 1) vector_result(Arguments a) {
  ((Four *)a.y)[T] = mapped(mapped(Four{{a.x[0], 2, 3, 4}}));
}
extern "C" __global__ void __launch_bounds__(64, 1) misaligned_argument(Arguments a) {
  a.y[AT] = mapped(*(const Four *)(a.x + 1)).v[2];
}
