/* Launches a task on each of two threads in several floating-point modes. For each launch it prints
 * whether each thread kept a subnormal number, and then whether each rounded up. */
#include <fenv.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>

#include "runtime.h"

static atomic_int arrived;
static int kept[2], rounded_up[2];

static void kernel(void *const *args, void *scratch, int64_t task) {
  volatile float tiny = 1e-30f, one = 1, product = tiny * 1e-10f, sum = one + tiny;
  kept[task] = product != 0;
  rounded_up[task] = sum > 1;
  for (arrived++; arrived % 2;) sched_yield(); /* so that no thread takes both tasks */
}

static void flush_to_zero(int on) {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~0x8000) | on << 15);
#else
  __builtin_aarch64_set_fpcr((__builtin_aarch64_get_fpcr() & ~(1 << 24)) | on << 24);
#endif
}

int main(void) {
  for (int launch = 0; launch < 4; launch++) {
    flush_to_zero(launch == 1);
    fesetround(launch == 2 ? FE_UPWARD : FE_TONEAREST);
    tvmops_launch(&(tvmops_context){.threads = 2}, kernel, 0, 2);
    printf("%d %d %d %d\n", kept[0], kept[1], rounded_up[0], rounded_up[1]);
  }
}
