// Reductions across lanes. Every lane of the wave must take part, and each gets the result.
#pragma once

#include "platform.h"

namespace aiter_like {

struct Sum {
  template <class T>
  AL_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {  // ignores NaN
  AL_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  template <class T>
  AL_DEVICE T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

// Over each subwarp of `lanes` adjacent lanes: a power of two up to kMaxLanes, the same in all
// subwarps.
template <int kMaxLanes, class T, class Op>
AL_DEVICE T subwarp_reduce(T value, Op op, int lanes = kMaxLanes) {
  static_assert(kMaxLanes <= kWaveSize);
  if constexpr (kMaxLanes > 1) {
    value = subwarp_reduce<kMaxLanes / 2>(value, op, lanes);
    if (lanes >= kMaxLanes) value = op(value, shuffle_xor<kMaxLanes / 2>(value));
  }
  return value;
}

template <class T, class Op>
AL_DEVICE T wave_reduce(T value, Op op) {
  return subwarp_reduce<kWaveSize>(value, op);
}

// Over the block, in a fixed order. `partial` is shared memory with an entry per wave; a barrier
// must come between this and its next use.
template <class T, class Op>
AL_DEVICE T block_reduce(T value, Op op, T* partial) {
  value = wave_reduce(value, op);
  if (lane_id() == 0) partial[wave_id()] = value;
  sync_block();
  value = partial[0];
  for (int wave = 1; wave < int(blockDim.x) / kWaveSize; ++wave) value = op(value, partial[wave]);
  return value;
}

}  // namespace aiter_like
