// What the lanes of a warp do together: shuffles, votes, ldmatrix and mma.
#pragma once
#include "halves.h"
#include "scheduler.h"

namespace sim {

// Waits for all lanes in the mask. The last to come runs `complete` for them all.
template <class Complete>
inline void converge(Operation operation, unsigned named, const void *site, Complete complete) {
  unsigned index = position.thread, warp = index / 32, me = 1u << index % 32;
  // Lanes past the end of the block do not exist, and the hardware does not wait for them.
  unsigned mask = named & lanes_of(warp);
  if (!(mask & me))
    fault(LAUNCH_FAILED, "divergent warp operation: the mask 0x%08x of %s leaves out its own lane",
          named, OPERATION_NAMES[operation]);
  if (operation >= LOAD_MATRICES && mask != ~0u)
    fault(LAUNCH_FAILED, "divergent warp operation: %s needs 32 lanes, and this warp has %d",
          OPERATION_NAMES[operation], __builtin_popcount(mask));
  Thread &thread = threads[index], *lanes = threads + 32 * warp;
  thread.state = AT_WARP_OPERATION, thread.operation = operation;
  thread.mask = mask, thread.site = site;
  waiting_lanes[warp] |= me;
  if ((waiting_lanes[warp] & mask) != mask || missing_lane(index) >= 0) return wait(thread);
  complete(lanes, mask);
  for (unsigned m = mask; m; m &= m - 1) lanes[__builtin_ctz(m)].state = RUNNABLE;
  waiting_lanes[warp] &= ~mask;
  wake(warp, mask & ~me);
}

inline unsigned source_lane(Operation operation, int lane, int operand, int width) {
  if (width < 1 || width > 32 || width & (width - 1))
    fault(LAUNCH_FAILED, "%s has the width %d, which is no power of two up to 32",
          OPERATION_NAMES[operation], width);
  int first = lane & -width, last = first + width - 1, by = operand & 31;
  switch (operation) {
    case SHUFFLE: return first + (by & (width - 1));
    case SHUFFLE_UP: return lane - by >= first ? lane - by : lane;
    case SHUFFLE_DOWN: return lane + by <= last ? lane + by : lane;
    default: return (lane ^ by) <= last ? lane ^ by : lane;
  }
}

// Of these operations only __syncwarp orders memory. Lanes may meet from different sites.
inline Bits exchange(Operation operation, unsigned named, Bits value, int operand, int width) {
  Thread &thread = threads[position.thread];
  thread.value = value;
  if (operation <= SHUFFLE_XOR)
    thread.source = source_lane(operation, position.thread % 32, operand, width);
  converge(operation, named, nullptr, [operation](Thread *lanes, unsigned mask) {
    unsigned warp = position.thread / 32;
    if (operation == SYNC_WARP) return order_lanes(warp, mask, mask == lanes_of(warp));
    auto holding = [=](Bits wanted) {
      unsigned found = 0;
      for (int lane = 0; lane < 32; lane++) found |= unsigned(lanes[lane].value == wanted) << lane;
      return found & mask;
    };
    unsigned ballot = operation == BALLOT ? holding(1) : 0;
    for (unsigned m = mask; m; m &= m - 1) {
      Thread &lane = lanes[__builtin_ctz(m)];
      // What a lane outside the mask gives is undefined, so it is poison.
      lane.result = operation == BALLOT       ? ballot
                    : operation == MATCH_ANY  ? holding(lane.value)
                    : mask >> lane.source & 1 ? lanes[lane.source].value
                                              : ~Bits(0);
    }
  });
  return thread.result;
}

// Lane l gets elements 2 (l % 4) and the next of row l / 4 of each matrix, or of its transpose.
inline Words load_matrices(Operation operation, const void *row, const void *site) {
  Thread &thread = threads[position.thread];
  check_operand<READ>("ldmatrix", true, row, 16);
  memcpy(&thread.words, row, 16);
  converge(operation, ~0u, site, [operation](Thread *lanes, unsigned) {
    uint16_t rows[32][8];
    for (int lane = 0; lane < 32; lane++) memcpy(rows[lane], &lanes[lane].words, 16);
    for (int lane = 0; lane < 32; lane++)
      for (int matrix = 0; matrix < 4; matrix++) {
        auto *m = rows + 8 * matrix;
        int i = lane / 4, j = lane % 4 * 2;
        lanes[lane].words[matrix] = operation == LOAD_MATRICES
                                        ? m[i][j] | unsigned(m[i][j + 1]) << 16
                                        : m[j][i] | unsigned(m[j + 1][i]) << 16;
      }
  });
  return thread.words;
}

// PTX leaves the order and rounding of a tensor core's sum open. Cards cut it short, as this does.
inline float toward_zero(double sum) {
  const float nearest = sum;
  const bool beyond = __builtin_isfinite(nearest) && __builtin_fabs(nearest) > __builtin_fabs(sum);
  return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, nearest) - beyond);
}

// mma.m16n8k16. With g = l / 4 and p = 2 (l % 4), lane l holds pairs that start at
//   a[g][p], a[g + 8][p], a[g][p + 8], a[g + 8][p + 8];  b[p][g], b[p + 8][g];  d[g][p], d[g + 8][p].
inline Floats multiply(Operation operation, Floats d, Words a, unsigned b0, unsigned b1,
                       const void *site) {
  Thread &thread = threads[position.thread];
  thread.sums = d, thread.words = a, thread.value = Bits(b1) << 32 | b0;
  converge(operation, ~0u, site, [operation](Thread *lanes, unsigned) {
    double left[16][16], right[8][16];
    auto unpack = [operation](double *to, unsigned pair) {
      for (int i = 0; i < 2; i++, pair >>= 16)
        to[i] = operation == MULTIPLY_HALF ? from_half(pair) : from_bfloat(pair);
    };
    for (int lane = 0; lane < 32; lane++) {
      int g = lane / 4, p = lane % 4 * 2;
      for (int r = 0; r < 4; r++) unpack(&left[g + r % 2 * 8][p + r / 2 * 8], lanes[lane].words[r]);
      for (int r = 0; r < 2; r++) unpack(&right[g][p + r * 8], lanes[lane].value >> 32 * r);
    }
    for (int lane = 0; lane < 32; lane++)
      for (int r = 0; r < 4; r++) {
        const double *row = left[lane / 4 + r / 2 * 8], *column = right[lane % 4 * 2 + r % 2];
        double sum = 0;
        for (int k = 0; k < 16; k++) sum += row[k] * column[k];
        lanes[lane].sums[r] = toward_zero(sum + lanes[lane].sums[r]);
      }
  });
  return thread.sums;
}

}  // namespace sim
