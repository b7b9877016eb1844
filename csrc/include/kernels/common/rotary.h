// Rotary position embedding. A lane holds both halves of its pairs, so rotating needs no shuffle
// and is safe in place.
#pragma once

#include "kernels/common/fp8.h"
#include "params/cache.h"

namespace aiter_like {

template <int kPairs>
struct Angles {
  Floats<kPairs> cos, sin;
};

// The angles of pairs [lane * kPairs, (lane + 1) * kPairs) at one position.
template <class X, int kPairs>
AL_DEVICE Angles<kPairs> table_angles(const RotaryTables& tables, int position, int lane) {
  const auto fetch = [&]<class T>(T) {
    return Angles<kPairs>{widen(load<kPairs>(tables.cos.at<T>(position) + lane * kPairs)),
                          widen(load<kPairs>(tables.sin.at<T>(position) + lane * kPairs))};
  };
  return tables.cos.dtype == DType::kF32 ? fetch(float{}) : fetch(X{});
}

// (a, b) -> (a cos - b sin, b cos + a sin). The runs hold the first and the second members of the
// pairs if is_neox, else whole pairs.
template <class X, int kPairs>
AL_DEVICE Array<Floats<kPairs>, 2> rotate_pairs(const Array<Packed<X, kPairs>, 2>& runs,
                                                bool is_neox, const Angles<kPairs>& by) {
  Array<Floats<kPairs>, 2> x{widen(runs[0]), widen(runs[1])};
  const auto turn = [&](float& a, float& b, int pair) {
    const float first = fmaf(a, by.cos[pair], -(b * by.sin[pair]));
    b = fmaf(b, by.cos[pair], a * by.sin[pair]);
    a = first;
  };
  if (is_neox) {
    AL_UNROLL
    for (int i = 0; i < kPairs; ++i) turn(x[0][i], x[1][i], i);
  } else {
    AL_UNROLL
    for (int i = 0; i < 2 * kPairs; i += 2) {
      turn(x[i / kPairs][i % kPairs], x[i / kPairs][i % kPairs + 1], i / 2);
    }
  }
  return x;
}

// Where those pairs lie in a row: in two runs of kPairs channels.
template <int kPairs>
struct RotaryPairs {
  using Values = Array<Floats<kPairs>, 2>;

  int column[2];
  bool is_neox;

  AL_DEVICE RotaryPairs(int dim, bool is_neox, int lane) : is_neox(is_neox) {
    column[0] = (is_neox ? lane : 2 * lane) * kPairs;
    column[1] = column[0] + (is_neox ? dim / 2 : kPairs);
  }

  template <class X>
  AL_DEVICE Array<Packed<X, kPairs>, 2> load_runs(const X* row) const {
    return {load<kPairs>(row + column[0]), load<kPairs>(row + column[1])};
  }

  template <class X>
  AL_DEVICE Values rotate(const Array<Packed<X, kPairs>, 2>& runs, const Angles<kPairs>& by) const {
    return rotate_pairs(runs, is_neox, by);
  }

  template <class X>
  AL_DEVICE void store_runs(X* row, const Values& values) const {
    store(row + column[0], narrow<X>(values[0]));
    store(row + column[1], narrow<X>(values[1]));
  }

  AL_DEVICE void store_runs_fp8(DType dtype, fp8* row, const Values& values, float factor) const {
    store(row + column[0], to_fp8(values[0] * factor, dtype));
    store(row + column[1], to_fp8(values[1] * factor, dtype));
  }
};

}  // namespace aiter_like
