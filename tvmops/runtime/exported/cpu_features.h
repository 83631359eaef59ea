/* Asks the CPU whether it has a feature. */
#ifndef TVMOPS_CPU_FEATURES_H
#define TVMOPS_CPU_FEATURES_H

#include "exported.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool tvmops_present(const tvmops_feature *feature) {
  enum { OSXSAVE = 1 << 27, AVX10_LEAF = 0x24 };
  unsigned words[4], saved = 0, high;
  __cpuid(1, words[0], words[1], words[2], words[3]);
  if (words[2] & OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  if ((saved & feature->state) != feature->state ||
      !__get_cpuid_count(feature->leaf, feature->subleaf, words, words + 1, words + 2, words + 3))
    return false;
  /* AVX10 has a version in place of bits. */
  if (feature->leaf == AVX10_LEAF) return (words[feature->word] & 0xFF) >= feature->bit;
  return words[feature->word] >> feature->bit & 1;
}
#else
#include <sys/auxv.h>

static bool tvmops_present(const tvmops_feature *feature) {
  return getauxval(feature->leaf) >> feature->bit & 1;
}
#endif

#endif
