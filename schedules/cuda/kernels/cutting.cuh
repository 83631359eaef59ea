// Cuts floats into 16-bit pieces that add up to them, and lays out a right operand's for wgmma.
#pragma once
#include <scalars.cuh>

// Two values' pieces, the largest first. Three bfloat16s hold a float32 exactly.
template <class T, int PIECES>
__device__ __forceinline__ void cut_pair(float low, float high, unsigned (&pieces)[PIECES]) {
#pragma unroll
  for (int n = 0; n < PIECES; n++) {
    pieces[n] = to_pair(T{}, low, high);
    low -= widen(T{uint16(pieces[n])}), high -= widen(T{uint16(pieces[n] >> 16)});
  }
}

// Times this, even a subnormal's last piece is a bfloat16.
constexpr float MAGNIFIED = 0x1p16f, LARGEST_CUT = 0x1p111f;

// A pack is 8 columns by 32 depths: for each piece, four squares of 8 x 8. Square q has the depths
// 8t + 2q and the next, for t up to 4, so that a thread's eight depths are neighbours.
constexpr int PACK_DEPTH = 32, SQUARE_WORDS = 32, PIECE_WORDS = 4 * SQUARE_WORDS, PACK_WORDS = 3 * PIECE_WORDS;

// A value that cannot be cut is kept as a NaN, which spoils its totals, and its own two halves.
constexpr unsigned UNCUT = 0x7fff;

__device__ __forceinline__ float from_pieces(const uint32 *pack, int column, int depth) {
  const uint16 *at = (const uint16 *)(pack + depth % 8 / 2 * SQUARE_WORDS + column * 4 + depth / 8) + depth % 2;
  const uint16 first = at[0], second = at[2 * PIECE_WORDS], third = at[4 * PIECE_WORDS];
  if (first == UNCUT) return bits_as<float>(unsigned(second) << 16 | third);
  return (widen(bfloat{first}) + (widen(bfloat{second}) + widen(bfloat{third}))) * (1 / MAGNIFIED);
}

// Each warp makes one pack. They lie by batch, then by depth, then by column.
template <class W, class Block = unsigned>
__device__ __forceinline__ void cutting(const W &work, Block block = blockIdx.x) {
  using Index = typename W::Index;
  const Index number = Index(block) * (W::THREADS / WARP) + threadIdx.x / WARP;
  if (number >= work.PACKS) return;
  const Index within = number % (work.SLICES * work.GROUPS), batch = number / (work.SLICES * work.GROUPS);
  const Index slice = W::READS_DEEP ? within % work.SLICES : within / work.GROUPS;
  const Index group = W::READS_DEEP ? within / work.SLICES : within % work.GROUPS;
  const int lane = threadIdx.x % WARP;
  float values[8];
  work.read(batch, least<Index>(group * 8 + lane / 4, work.N - 1), slice * 4 + lane % 4, values);
  uint32 *pack;
  work.place(batch, slice, group, pack);
#pragma unroll
  for (int square = 0; square < 4; square++) {
    unsigned pieces[3];
    cut_pair<bfloat>(values[2 * square] * MAGNIFIED, values[2 * square + 1] * MAGNIFIED, pieces);
#pragma unroll
    for (int n = 0; n < 2; n++) {
      const unsigned bits = bits_as<unsigned>(values[2 * square + n]), kept[] = {UNCUT, bits >> 16, bits & 0xffff};
      if (fabsf(values[2 * square + n]) < LARGEST_CUT) continue;
#pragma unroll
      for (int piece = 0; piece < 3; piece++)
        pieces[piece] = (pieces[piece] & 0xffff0000u >> 16 * n) | kept[piece] << 16 * n;
    }
#pragma unroll
    for (int piece = 0; piece < 3; piece++) pack[piece * PIECE_WORDS + square * SQUARE_WORDS + lane] = pieces[piece];
  }
}
