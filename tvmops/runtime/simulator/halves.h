// Conversions between float and the two 16-bit formats, as PTX's cvt.rn does them.
#pragma once

namespace sim {

inline float from_half(unsigned short bits) {
  unsigned sign = unsigned(bits & 0x8000) << 16, rest = bits & 0x7fff;
  unsigned wide = rest >= 0x7c00  ? rest << 13 | 0x7f800000
                  : rest >= 0x400 ? (rest << 13) + (112 << 23)
                                  : __builtin_bit_cast(unsigned, rest * 0x1p-24f);
  return __builtin_bit_cast(float, sign | wide);
}

inline float from_bfloat(unsigned short bits) {
  return __builtin_bit_cast(float, unsigned(bits) << 16);
}

inline unsigned short round_to_half(float x) {
  unsigned bits = __builtin_bit_cast(unsigned, x);
  unsigned sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
  if (rest > 0x7f800000) return 0x7fff;
  if (rest >= 0x477ff000) return sign | 0x7c00;
  // Floats near 0.5 are spaced as subnormal halves are, so the addition does the rounding.
  if (rest < 0x38800000)
    return sign | (__builtin_bit_cast(unsigned, __builtin_fabsf(x) + 0.5f) - 0x3f000000);
  return sign | (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

inline unsigned short round_to_bfloat(float x) {
  unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace sim
