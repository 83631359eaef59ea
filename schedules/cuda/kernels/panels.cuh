// One operand's SIDE x DEPTH elements in shared memory, and how threads fetch them. The operand may
// be any expression, such as the windows of a convolution.
#pragma once
#include <scalars.cuh>

// A line is padded by 16 bytes, so that the same stretch of eight neighbouring lines lies in
// different banks.
template <class T, int SIDE_, int DEPTH_, bool DEEP> struct Panel {
  static constexpr bool ALONG_DEPTH = DEEP;
  static constexpr int SIDE = SIDE_, DEPTH = DEPTH_, STRIDE = (DEEP ? DEPTH : SIDE) + 16 / sizeof(T);
  static constexpr int SIZE = (DEEP ? SIDE : DEPTH) * STRIDE;

  static __device__ __forceinline__ int at(int side, int depth) {
    return DEEP ? side * STRIDE + depth : depth * STRIDE + side;
  }
};

// Neighbouring threads take neighbouring vectors of LANES elements, along the depth or the side.
// Past the last row the last is repeated, and past the last depth all are zero.
template <class Layout, int THREADS, int LANES, bool READS_DEEP, int UNROLL = 1024, class T, class Index,
          class Depths, class Fetch>
__device__ __forceinline__ void fill(unsigned thread, T *panel, Index side0, Index sides, Index depth0,
                                     Depths depths, Fetch fetch) {
  constexpr int SIDE = Layout::SIDE, DEPTH = Layout::DEPTH;
  constexpr int SIDE_RUN = READS_DEEP ? 1 : LANES, DEPTH_RUN = READS_DEEP ? LANES : 1;
  constexpr int LINE = (READS_DEEP ? DEPTH : SIDE) / LANES, VECTORS = SIDE * DEPTH / LANES;
#pragma unroll UNROLL
  for (int first = 0; first < VECTORS; first += THREADS) {
    if (VECTORS % THREADS && first + thread >= VECTORS) break;
    constexpr bool WHOLE_LINES = THREADS % LINE == 0;
    const int along = (WHOLE_LINES ? thread : first + thread) % LINE;
    const int line = WHOLE_LINES ? first / LINE + thread / LINE : (first + thread) / LINE;
    const int side = READS_DEEP ? line : along, depth = READS_DEEP ? along : line;
    Index row = side0 / SIDE_RUN + side, step = depth0 / DEPTH_RUN + depth;
    if (sides % SIDE) row = least<Index>(row, sides / SIDE_RUN - 1);
    const bool valid = depths % DEPTH == 0 || step < depths / DEPTH_RUN;
    fetch(row, valid ? step : 0, valid, panel + Layout::at(side * SIDE_RUN, depth * DEPTH_RUN));
  }
}

// Neighbouring blocks go down a band of tiles before they go across, to share operands in L2.
template <int ROWS, class W, class Count>
__device__ __forceinline__ void place_tile(const W &work, Count number, Count &down, Count &across) {
  const Count DOWN = (work.M + ROWS - 1) / ROWS, ACROSS = (work.N + W::COLUMNS - 1) / W::COLUMNS;
  const Count BAND = DOWN < 8 ? DOWN : 8;
  const Count top = number / (BAND * ACROSS) * BAND, within = number % (BAND * ACROSS);
  const Count height = DOWN % BAND ? least(BAND, DOWN - top) : BAND;
  down = top + within % height, across = within / height;
}
