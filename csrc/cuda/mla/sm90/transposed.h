// Results of products with swapped operands, whose columns are the tile's query rows.
#pragma once

#include "mla/sm90/stage.h"

namespace aiter_like {

// The i-th of the query rows that a lane has results for.
AL_DEVICE int transposed_row(int i) {
  return AccumulatorLayout::lane_column() + AccumulatorLayout::column(i);
}

// S^T in a warpgroup: every fourth lane has two keys of a row.
struct TransposedScores {
  static AL_DEVICE int lane_key() {
    return wave_id() % 4 * AccumulatorLayout::kRows + AccumulatorLayout::row(0);
  }
  static AL_DEVICE constexpr int key(int i) { return 8 * i; }

  template <class Op>
  static AL_DEVICE float row_reduce(float value, Op op) {
    value = op(value, shuffle_xor<4>(value));
    value = op(value, shuffle_xor<8>(value));
    return op(value, shuffle_xor<16>(value));
  }
};

// When a row is finished, one lane has all of it.
struct OneLane {
  static AL_DEVICE float row_reduce(float value, auto) { return value; }
};

// Rounds a warpgroup's results, and turns them back into the rows of a subtile.
template <class T, int kLaneRows>
AL_DEVICE void store_transposed(const Array<Floats<kLaneRows>, 2>& results, char* rows) {
  const uint32_t mine = SmemTileSw128::offset(lane_id() / 16 * 8 + lane_id() % 8,
                                              wave_id() % 4 * 2 + lane_id() / 8 % 2);
  AL_UNROLL
  for (int step = 0; step < kLaneRows / 4; ++step) {
    ptx::stmatrix_transposed(
        ptx::shared_address(rows) + mine + step * 16 * SmemTileSw128::kRowBytes,
        to_operand<T>(results, step));
  }
}

}  // namespace aiter_like
