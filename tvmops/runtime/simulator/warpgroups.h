// wgmma, of which each warp does its 16 rows. Until a product is awaited, its totals are poison
// and it may still read its operands.
#pragma once
#include <array>

#include "bulk_copies.h"
#include "warps.h"

namespace sim {

constexpr int DEPTH = 16, MAX_COLUMNS = 256;

struct Totals {
  std::array<float *, 32> homes;  // each lane's registers
  int columns;
  unsigned group;  // of the last product into them
  float values[16][MAX_COLUMNS];
};

struct Operand {
  Bits descriptor;
  bool turned;
  int first, sides;
  unsigned group;
};

struct WarpProducts {
  Stamp since;
  bool begun;
  unsigned groups;
  std::vector<Totals> totals;
  std::vector<Operand> operands;
};

inline WarpProducts &own_products() {
  static WarpProducts all[MAX_THREADS / 32];
  WarpProducts &own = all[position.thread / 32];
  if (own.since < launch.block_start) own = {now};
  return own;
}

// Visits its pieces of eight elements, which run along the side if it is turned, and else the depth.
template <class Visit> inline void for_pieces(const Operand &operand, Visit visit) {
  const auto field = [&](int shift) { return (operand.descriptor >> shift & 0x3fff) << 4; };
  const size_t leading = field(16), stride = field(32), mode = operand.descriptor >> 62;
  char *const start = shared.start + own_rank() * position.shared_stride + field(0);
  if (mode > 1 || (!mode && operand.turned))
    fault(LAUNCH_FAILED, "this layout of a wgmma operand is not simulated");
  for (int n = 0; n < operand.sides; n += operand.turned ? 8 : 1)
    for (int k = 0, side = operand.first + n; k < DEPTH; k += operand.turned ? 1 : 8)
      visit(n, k,
            !mode            ? start + side / 8 * stride + k / 8 * leading + side % 8 * 16
            : operand.turned ? swizzled(start + side / 64 * leading + k / 8 * stride +
                                        k % 8 * LINE_BYTES + side % 64 * 2)
                             : swizzled(start + side / 8 * stride + side % 8 * LINE_BYTES + k * 2));
}

// Lanes pass these two at different times, and only the first counts for its warp.
inline void begin_products() {
  if (position.thread % 32 == 0) own_products().begun = true;
}

inline void commit_products() {
  if (position.thread % 32 == 0) own_products().groups++;
}

// Lane l holds d[l / 4][2 (l % 4)] and the next, the same 8 rows down, and so on 8 columns across.
template <class Visit> inline void for_registers(Totals &totals, Visit visit) {
  for (int lane = 0; lane < 32; lane++)
    for (int r = 0; r < totals.columns / 2; r++)
      visit(totals.homes[lane][r],
            totals.values[lane / 4 + r / 2 % 2 * 8][r / 4 * 8 + lane % 4 * 2 + r % 2]);
}

inline Totals &take_totals(WarpProducts &warp, const Thread *lanes) {
  for (Totals &totals : warp.totals)
    if (totals.homes[0] == lanes[0].product->totals) return totals;
  Totals &totals = warp.totals.emplace_back();
  totals.columns = lanes[0].product->columns;
  for (int lane = 0; lane < 32; lane++) totals.homes[lane] = lanes[lane].product->totals;
  for_registers(totals, [](float &home, float &value) { value = home, memset(&home, POISON, 4); });
  return totals;
}

inline void start_product(const Product &part, const void *site) {
  threads[position.thread].product = &part;
  converge(START_PRODUCT, ~0u, site, [](Thread *lanes, unsigned) {
    const Product &all = *lanes[0].product;
    WarpProducts &warp = own_products();
    if (!warp.begun) fault(LAUNCH_FAILED, "missing fence: no wgmma.fence follows the last await");
    static double left[DEPTH][MAX_COLUMNS], right[DEPTH][MAX_COLUMNS];
    const auto widen = all.bfloat ? from_bfloat : from_half;
    const auto fetch = [&](const Operand &operand, double(*to)[MAX_COLUMNS]) {
      warp.operands.push_back(operand);
      for_pieces(operand, [&](int n, int k, const char *piece) {
        read_published("wgmma", piece, 16);
        for (int i = 0; i < 8; i++)
          (operand.turned ? to[k][n + i] : to[k + i][n]) = widen(((const uint16_t *)piece)[i]);
      });
    };
    fetch({all.right, all.right_turned, 0, all.columns, warp.groups}, right);
    if (all.left)
      fetch({all.left, all.left_turned, int(position.thread / 32 % 4 * 16), 16, warp.groups}, left);
    for (int lane = 0; lane < 32 && !all.left; lane++)
      for (int n = 0; n < 8; n++)
        left[n / 4 * 8 + lane % 4 * 2 + n % 2][lane / 4 + n / 2 % 2 * 8] =
            widen(lanes[lane].product->registers[n / 2] >> n % 2 * 16);
    Totals &totals = take_totals(warp, lanes);
    totals.group = warp.groups;
    for (int i = 0; i < 16; i++)
      for (int first = 0; first < all.columns; first += 8) {
        double sums[8] = {};
        for (int k = 0; k < DEPTH; k++)
          for (int j = 0; j < 8; j++) sums[j] += left[k][i] * right[k][first + j];
        for (int j = 0; j < 8; j++) {
          float &total = totals.values[i][first + j];
          total = toward_zero(sums[j] + (all.keeps ? total : 0));
        }
      }
  });
}

inline void await_products(int pending, const void *site) {
  converge(AWAIT_PRODUCTS, ~0u, site, [pending](Thread *, unsigned) {
    WarpProducts &warp = own_products();
    const auto retire = [&](auto &list, auto finish) {
      const auto done = [&](auto &each) { return each.group + pending < warp.groups; };
      for (auto &each : list)
        if (done(each)) finish(each);
      list.erase(std::remove_if(list.begin(), list.end(), done), list.end());
    };
    retire(warp.operands, [](const Operand &operand) {
      for_pieces(operand, [](int, int, const char *piece) { touch<READ>(shared, piece, 16); });
    });
    retire(warp.totals, [](Totals &totals) {
      for_registers(totals, [](float &home, float value) { home = value; });
    });
    warp.begun = false;
    order_lanes(position.thread / 32, ~0u, true);
  });
}

}  // namespace sim
