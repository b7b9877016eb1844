// RoPE on the fly, for the portable GQA kernel.
#pragma once

#include "kernels/rope/angles.h"
#include "params/attention.h"

namespace aiter_like {

// Rotates rows in shared memory, pairing channel n with n + dim / 2, for a `dim` up to kDim.
template <class X, int kDim>
struct RowRotator {
  static constexpr int kPairs = 2, kTasksPerRow = kDim / 2 / kPairs;

  double turns_per_position[kDim / 2];

  // Whole turns are removed in fp64, which keeps far positions exact.
  static AL_DEVICE float cos_of_turns(double turns) {
    return ComputedAngles<X>::sin_of_turns(0.25 - fabs(turns - rint(turns)));
  }

  template <class Threads>
  AL_DEVICE void prepare(const OnTheFlyRope& rope) {
    for (int pair = Threads::index(); pair < kDim / 2; pair += Threads::count()) {
      turns_per_position[pair] = exp2(pair * rope.log2_ratio) * rope.slowdown * 0.15915494309189535;
    }
  }

  template <class Threads, int kPitch, class Position>
  AL_DEVICE void rotate(X (*rows)[kPitch], int count, int dim, Position position_of) const {
    AL_NO_UNROLL
    for (int task = Threads::index(); task < count * kTasksPerRow; task += Threads::count()) {
      const int row = task / kTasksPerRow, part = task % kTasksPerRow;
      if (part * 2 * kPairs >= dim) continue;
      const double position = position_of(row);
      Angles<kPairs> angles;
      AL_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const double turns = position * turns_per_position[part * kPairs + i];
        angles.cos[i] = cos_of_turns(turns), angles.sin[i] = cos_of_turns(turns - 0.25);
      }
      const RotaryPairs<kPairs> pairs(dim, true, part);
      pairs.store_runs(rows[row], pairs.rotate(pairs.load_runs(rows[row]), angles));
    }
  }
};

}  // namespace aiter_like
