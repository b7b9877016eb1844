// A chunk's products, one wave at a time. They are done when they return.
#pragma once

#include "chunk.h"

namespace aiter_like {

template <class X>
struct WaveProducts {
  using F = Fragment<X>;

  // For the wave's 16 rows of `inputs`. It calls `meanwhile` before it waits for anything.
  static AL_DEVICE RowProducts<X> of_inputs(const QueriesAndKeys<X>& inputs, int wave,
                                            auto meanwhile) {
    RowProducts<X> sums{};
    AL_UNROLL
    for (int c = 0; c < kMaxKeyDim; c += 16) {
      const auto a = F::load(inputs, 16 * wave, c);
      F::multiply(sums.with_own, 0, a, F::as_right(a));
      F::multiply(sums.with_keys, 0, a, F::load_right(inputs, 0, c));
      F::multiply(sums.with_keys, 1, a, F::load_right(inputs, 16, c));
    }
    meanwhile();
    return sums;
  }

  // sums (+)= a tile[:, first_column:]^T
  template <int kSteps>
  static AL_DEVICE void with_rows(auto& sums, const Array<typename F::Operand, kSteps>& a,
                                  const auto& tile, int first_column, bool add) {
    constexpr int kTiles = sizeof sums[0] / sizeof(Floats<4>);
    if (!add) sums = {};
    AL_UNROLL
    for (int i = 0; i < kTiles * kSteps; ++i)
      F::multiply(sums, i % kTiles, a[i / kTiles],
                  F::load_right(tile, i % kTiles * 16, first_column + i / kTiles * 16));
  }

  // sums += a tile
  static AL_DEVICE void with_columns(auto& sums, const auto& a, const auto& tile) {
    constexpr int kTiles = kMaxKeyDim / 16;
    AL_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      F::multiply(sums, i % kTiles, a[i / kTiles],
                  F::load_right_transposed(tile, i / kTiles * 16, i % kTiles * 16));
    }
  }

  template <int kPending>
  static AL_DEVICE void wait(auto&) {}
  static AL_DEVICE void hold(auto&) {}
  static AL_DEVICE void publish_writes() {}
};

}  // namespace aiter_like
