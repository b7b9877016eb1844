// `WaveMatrix` for 32 query rows, on the 32 x 32 MFMA. A read of LDS feeds twice the work, and the
// vector unit is held up for half as long, but a lane needs twice the registers.
#pragma once

#include "mfma32x32.h"

namespace aiter_like {

template <class X, int kColumns = 128>
struct WaveMatrix32 : Mfma32x32 {
  using Element = X;

  static constexpr int kRows = kSide, kLaneRows = 1, kKeys = kSide, kLaneKeys = kLaneValues;
  static constexpr int kTerms = sizeof(X) == 1 ? 32 : 8;  // of a step, in each lane
  static constexpr int kStep = 2 * kTerms, kOutputColumns = kColumns, kTiles = kColumns / kSide;
  static constexpr int kPadding = 16 / sizeof(X), kValuePadding = 32;

  using Query = Packed<X, kTerms>;
  using Probs = Array<Packed<X, 8>, 2>;
  using Scores = Array<Floats<kLaneKeys>, kLaneRows>;
  using Output = Array<Floats<kTiles * kLaneValues>, kLaneRows>;

  static AL_DEVICE int row(int) { return Mfma32x32::row(); }

  // Two lanes share a row. For `add_dots`, each may hold any half of its columns.
  static constexpr int kSharers = 2;
  static AL_DEVICE int sharer() { return half(); }
  static AL_DEVICE int lane_of_sharer(int i) { return row(0) + i * kSide; }

  template <int kPitch>
  static AL_DEVICE Query load_query(const X* rows) {
    return load<kTerms>(rows + row(0) * kPitch + half() * kTerms);
  }

  // `keys` starts at the columns that this lane holds of its row. kTerms of them are quickest.
  template <int kPitch, int kColumnsHeld>
  static AL_DEVICE void add_dots(Scores& scores, const Packed<X, kColumnsHeld>* rows,
                                 const X* keys) {
    static_assert(banks::ways<X>([](int lane) { return lane % kSide * kPitch; }) == 1);
    scores[0] = multiply(load<kColumnsHeld>(keys + row(0) * kPitch), *rows, scores[0]);
  }

  template <int kPitch>
  static AL_DEVICE void add_scores(Scores& scores, const Query& query, const X* keys) {
    add_dots<kPitch>(scores, &query, keys + half() * kTerms);
  }

  static AL_DEVICE Probs to_probs(const Scores& scores) {
    const auto steps = bit_cast<Array<typename WaveMatrix<X>::Scores, 2>>(scores);
    return {WaveMatrix<X>::to_probs(steps[0]), WaveMatrix<X>::to_probs(steps[1])};
  }

#if AL_ARCH == 950
  template <int kPitch>
  static AL_DEVICE void add_values(Output& out, const Probs& probs, const X* values) {
    constexpr auto read_by = [](int lane) {
      return (lane / 32 * 4 + lane % 16 / 4) * kPitch + regrouped((lane & 16) + lane % 4 * 4);
    };
    static_assert(banks::ways_in_order<8, 256>(read_by) == 1);
    auto sums = bit_cast<Array<Floats<kLaneValues>, kTiles>>(out);
    AL_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int step = i / kTiles, subtile = i % kTiles;
      const X* const first = values + read_by(lane_id()) + step * 16 * kPitch + subtile * kSide;
      sums[subtile] = multiply(read_column(first, 8 * kPitch), probs[step], sums[subtile]);
    }
    out = bit_cast<Output>(sums);
  }
#else
  // A lane reads kTiles columns of each key and transposes them in registers, so product t covers
  // columns t, t + kTiles, ...
  static constexpr int kAdjacent = 4 * kTiles;
  static AL_DEVICE int lane_column() { return half() * kAdjacent; }
  static constexpr int column(int i) { return i / kAdjacent * 2 * kAdjacent + i % kAdjacent; }

  template <int kPitch>
  static AL_DEVICE void add_values(Output& out, const Probs& probs, const X* values) {
    constexpr auto read_by = [](int lane) { return lane / 32 * 4 * kPitch + lane % 32 * kTiles; };
    static_assert(banks::ways_in_order<kTiles * sizeof(X)>(read_by) == 1);
    AL_UNROLL
    for (int step = 0; step < 2; ++step) {
      Array<Packed<X, kTiles>, 8> rows;
      AL_UNROLL
      for (int j = 0; j < 8; ++j)
        rows[j] = load<kTiles>(values + read_by(lane_id()) + key(8 * step + j) * kPitch);
      AL_UNROLL
      for (int t = 0; t < kTiles; ++t) {
        const Packed<X, 8> column = column_of(rows, t);
        Floats<kLaneValues> sums;
        AL_UNROLL
        for (int r = 0; r < kLaneValues; ++r) sums[r] = out[0][r * kTiles + t];
        sums = multiply(column, probs[step], sums);
        AL_UNROLL
        for (int r = 0; r < kLaneValues; ++r) out[0][r * kTiles + t] = sums[r];
      }
    }
  }
#endif
};

}  // namespace aiter_like
