// Matrices of 16 rows in a wave's registers, and their products on MFMA. Products are computed
// transposed, so that sums become the left operand of the next one without leaving their lanes.
// cuda/platform/fragment.h is its twin.
#pragma once

#include <mfma.h>

#include "kernels/common/swizzled_tile.h"

namespace aiter_like {

template <class X>
struct Fragment {
  static constexpr int kLaneRows = 1, kRun = 4;

  // `sums[r][i]` is in row(r) and column(i). Runs of kRun values are adjacent.
  template <int kColumns>
  using Sums = Array<Floats<kColumns / 4>, kLaneRows>;
  using Operand = Array<uint32_t, 2>;  // 16 x 16

  static AL_DEVICE int row(int) { return lane_id() % 16; }
  static AL_DEVICE int column(int i) { return lane_id() / 16 * 4 + i / 4 * 16 + i % 4; }

  // `first_row` and `first_column` are multiples of 8 and of 16.
  static AL_DEVICE Operand load(const auto& tile, int first_row, int first_column) {
    return bit_cast<Operand>(
        aiter_like::load<4>(tile.at(first_row + row(0), first_column + column(0))));
  }

  static AL_DEVICE Operand load_transposed(const auto& tile, int first_row, int first_column) {
#if AL_ARCH == 950
    return amdgcn::read_transposed(
        tile.at(first_row + lane_id() / 4, first_column + lane_id() % 4 * 4));
#else
    Array<X, 4> values;
    AL_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = *tile.at(first_row + column(i), first_column + row(0));
    return bit_cast<Operand>(values);
#endif
  }

  // Left and right operands are alike here.
  static AL_DEVICE Operand as_right(const Operand& a) { return a; }

  static AL_DEVICE Operand load_right(const auto& tile, int first_row, int first_column) {
    return load(tile, first_row, first_column);
  }

  static AL_DEVICE Operand load_right_transposed(const auto& tile, int first_row,
                                                 int first_column) {
    return load_transposed(tile, first_row, first_column);
  }

  static AL_DEVICE void store_transposed(auto& tile, int first_row, int first_column,
                                         const Operand& operand) {
    AL_UNROLL
    for (int i = 0; i < 4; ++i)
      *tile.at(first_row + column(i), first_column + row(0)) = bit_cast<Array<X, 4>>(operand)[i];
  }

  // Columns [16 n, 16 n + 16).
  static AL_DEVICE Operand rounded(const auto& sums, int n) {
    return bit_cast<Operand>(narrow<X>(part(sums, n)));
  }

  static AL_DEVICE Sums<16> widened(const Operand& operand) {
    return {widen(bit_cast<Packed<X, 4>>(operand))};
  }

  // Adds a b^T to columns [16 n, 16 n + 16).
  static AL_DEVICE void multiply(auto& sums, int n, const Operand& a, const Operand& b) {
    const Floats<4> result = amdgcn::mfma(X{}, b, a, part(sums, n));
    AL_UNROLL
    for (int i = 0; i < 4; ++i) sums[0][4 * n + i] = result[i];
  }

 private:
  static AL_DEVICE Floats<4> part(const auto& sums, int n) {
    return {sums[0][4 * n], sums[0][4 * n + 1], sums[0][4 * n + 2], sums[0][4 * n + 3]};
  }
};

}  // namespace aiter_like
