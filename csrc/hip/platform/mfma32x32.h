// Attention's operands for the 32 x 32 MFMA, and how they lie in LDS.
//
// As in matrix.h both products are transposed, so a query stays in lanes l and l + 32. A subtile is
// 32 keys by 32 columns, and is multiplied in two steps of 16. A wave writes one with two runs of 8
// columns in each lane, from two neighbouring keys. No read or write has a bank conflict.
#pragma once

#include "matrix.h"

namespace aiter_like {

struct Mfma32x32 {
  static constexpr int kSide = 32, kLaneValues = 16, kRun = 8;

  static AL_DEVICE int half() { return lane_id() / kSide; }
  static AL_DEVICE int row() { return lane_id() % kSide; }

  // A lane's i-th score is for key lane_key() + key(i).
  static AL_DEVICE int lane_key() { return half() * 4; }
  static constexpr int key(int i) { return i / 4 * 8 + i % 4; }

  // Exchanges bits 2 and 3, which makes runs of 8 of the runs of 4 that a lane's sums come in.
  static constexpr int regrouped(int i) { return (i & ~12) | (i & 4) << 1 | (i & 8) >> 1; }

  // A lane's i-th value of an output row is in column lane_column() + column(i).
  static AL_DEVICE int lane_column() { return half() * kRun; }
  static constexpr int column(int i) { return i / kRun * 2 * kRun + i % kRun; }
  static constexpr bool is_within(int, int) { return true; }

  template <class Op>
  static AL_DEVICE float row_reduce(float value, Op op) {
    return op(value, shuffle_xor<kSide>(value));
  }

  // Where the first of a lane's two runs is written.
  static constexpr int written_key(int lane) {
    return lane / 16 * 8 + lane / 4 % 2 * 4 + lane / 8 % 2 * 2;
  }
  static constexpr int written_column(int lane) { return lane % 4 * kRun; }
};

template <class X>
using RunPair = Array<Packed<X, Mfma32x32::kRun>, 2>;

// 32 keys, row by row.
template <class X, int kDim>
struct KeyTiles {
  static constexpr int kTerms = 16 / sizeof(X);  // that a lane reads at once
  static constexpr int kPitch = kDim + kTerms;

  alignas(16) X elements[Mfma32x32::kSide * kPitch];

  static constexpr int written(int lane) {
    return Mfma32x32::written_key(lane) * kPitch + Mfma32x32::written_column(lane);
  }
  static constexpr int read_by(int lane) { return lane % 32 * kPitch + lane / 32 * kTerms; }

  AL_DEVICE void write(int subtile, const RunPair<X>& runs) {
    static_assert(banks::ways_in_order<sizeof runs[0], 128, X>(written) == 1);
    X* const to = elements + written(lane_id()) + subtile * Mfma32x32::kSide;
    store(to, runs[0]);
    store(to + kPitch, runs[1]);
  }

  // For the 32 bytes of a step.
  AL_DEVICE Packed<X, kTerms> read(int step) const {
    static_assert(banks::ways<X>(read_by) == 1);
    return load<kTerms>(elements + read_by(lane_id()) + step * 2 * kTerms);
  }
};

#if AL_ARCH == 950
// Values lie row by row, with a gap after every fourth, and reading transposes them.
template <class X>
struct ValueTile {
  static constexpr int at(int key, int column) {
    return (key + key / 4) * Mfma32x32::kSide + column;
  }
  static constexpr int written(int lane) {
    return at(Mfma32x32::written_key(lane), Mfma32x32::written_column(lane));
  }
  static constexpr int read_by(int lane) {
    return at(lane / 32 * 4 + lane % 16 / 4, Mfma32x32::regrouped((lane & 16) + lane % 4 * 4));
  }

  alignas(16) X elements[at(Mfma32x32::kSide, 0)];

  AL_DEVICE void write(const RunPair<X>& runs) {
    static_assert(banks::ways_in_order<16>(written) == 1);
    store(elements + written(lane_id()), runs[0]);
    store(elements + written(lane_id()) + at(1, 0), runs[1]);
  }

  // For the 16 keys of a step.
  AL_DEVICE Packed<X, 8> read(int step) const {
    static_assert(banks::ways_in_order<8, 256>(read_by) == 1);
    return read_column(elements + read_by(lane_id()) + at(step * 16, 0), at(8, 0));
  }
};
#else
// Values are transposed as they are written, once for the whole block. A column's keys are in the
// order of P, and its start is what spreads both reads and writes over the banks.
template <class X>
struct ValueTile {
  static constexpr int start(int column) {
    return column % 2 * 40 + column / 8 * 80 + column % 8 / 2 * 352;
  }
  static constexpr int written(int lane) {
    return start(Mfma32x32::written_column(lane)) +
           Mfma32x32::regrouped(Mfma32x32::written_key(lane));
  }
  static constexpr int read_by(int lane) {
    return start(Mfma32x32::regrouped(lane % 32)) + lane / 32 * 8;
  }

  alignas(16) X elements[start(Mfma32x32::kSide - 1) + Mfma32x32::kSide];

  AL_DEVICE void write(const RunPair<X>& runs) {
    static_assert(banks::ways_in_order<4>(written) == 1);
    AL_UNROLL
    for (int t = 0; t < Mfma32x32::kRun; ++t) {
      store(elements + written(lane_id()) + start(t), Packed<X, 2>{pair_of(runs[0], runs[1], t)});
    }
  }

  // For the 16 keys of a step.
  AL_DEVICE Packed<X, 8> read(int step) const {
    static_assert(banks::ways(read_by) == 1);
    return load<8>(elements + read_by(lane_id()) + step * 16);
  }
};
#endif

}  // namespace aiter_like
