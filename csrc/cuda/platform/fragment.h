// Matrices of 16 rows in a warp's registers, and their products on mma.sync. Sums become the left
// operand of the next product without leaving their lanes. hip/platform/fragment.h is its twin.
#pragma once

#include <ptx/hopper.h>

#include "kernels/common/swizzled_tile.h"
#include "matrix.h"

namespace aiter_like {

template <class X>
struct Fragment {
  static constexpr int kLaneRows = 2, kRun = 2;

  // `sums[r][i]` is in row(r) and column(i). Runs of kRun values are adjacent.
  template <int kColumns>
  using Sums = Array<Floats<kColumns / 4>, kLaneRows>;
  using Operand = Array<uint32_t, 4>;  // 16 x 16

  static AL_DEVICE int row(int r) { return AccumulatorLayout::row(r); }
  static AL_DEVICE int column(int i) {
    return AccumulatorLayout::lane_column() + AccumulatorLayout::column(i);
  }

  // `row` and `column` are multiples of 8 and of 16.
  static AL_DEVICE Operand load(const auto& tile, int row, int column) {
    return ptx::ldmatrix(down_first(tile, row, column));
  }

  static AL_DEVICE Operand load_transposed(const auto& tile, int row, int column) {
    return ptx::ldmatrix_transposed(across_first(tile, row, column));
  }

  // A right operand has the same values, in the order in which mma.sync pairs its registers.
  static AL_DEVICE Operand as_right(const Operand& a) { return {a[0], a[2], a[1], a[3]}; }

  static AL_DEVICE Operand load_right(const auto& tile, int row, int column) {
    return ptx::ldmatrix(across_first(tile, row, column));
  }

  static AL_DEVICE Operand load_right_transposed(const auto& tile, int row, int column) {
    return ptx::ldmatrix_transposed(down_first(tile, row, column));
  }

  static AL_DEVICE void store_transposed(auto& tile, int row, int column, const Operand& operand) {
    if constexpr (AL_ARCH >= 90) {
      ptx::stmatrix_transposed(across_first(tile, row, column), operand);
    } else {
      const auto values = bit_cast<Array<X, 8>>(operand);
      AL_UNROLL
      for (int i = 0; i < 8; ++i) {
        *tile.at(row + Fragment::column(i / 4 * 2 + i % 2), column + Fragment::row(i / 2 % 2)) =
            values[i];
      }
    }
  }

  // Columns [16 n, 16 n + 16).
  template <int kCount>
  static AL_DEVICE Operand rounded(const Array<Floats<kCount>, kLaneRows>& sums, int n) {
    return to_operand<X>(sums, n);
  }

  static AL_DEVICE Sums<16> widened(const Operand& operand) {
    return {widen(Packed<X, 4>{operand[0], operand[2]}),
            widen(Packed<X, 4>{operand[1], operand[3]})};
  }

  // Adds a b^T to columns [16 n, 16 n + 16).
  static AL_DEVICE void multiply(auto& sums, int n, const Operand& a, const Operand& b) {
    ptx::mma(X{}, &sums[0][4 * n], &sums[1][4 * n], a, b[0], b[1]);
    ptx::mma(X{}, &sums[0][4 * n + 2], &sums[1][4 * n + 2], a, b[2], b[3]);
  }

 private:
  static AL_DEVICE uint32_t address(const auto& tile, int row, int column, uint32_t lane_row,
                                    uint32_t piece) {
    return ptx::shared_address(&tile) + row * 128 + tile.offset(lane_row, column + piece * 8);
  }

  // This lane's address for moving four 8 x 8 tiles, in either order.
  static AL_DEVICE uint32_t down_first(const auto& tile, int row, int column) {
    const uint32_t lane = lane_id();
    return address(tile, row, column, lane % 16, lane / 16);
  }

  static AL_DEVICE uint32_t across_first(const auto& tile, int row, int column) {
    const uint32_t lane = lane_id();
    return address(tile, row, column, lane / 16 * 8 + lane % 8, lane / 8 % 2);
  }
};

}  // namespace aiter_like
