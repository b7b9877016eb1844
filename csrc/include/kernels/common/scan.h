// Prefix sums across lanes and across a block. The order of the additions is fixed, so float sums
// have the same bits on every run. Every thread must take part.
#pragma once

#include "platform.h"

namespace aiter_like {

template <class T>
struct PrefixSum {
  T before;  // over the threads before this one; exactly zero if all of theirs are
  T total;
};

// Over each subwarp of kLanes adjacent lanes.
template <int kLanes = kWaveSize, class T>
AL_DEVICE PrefixSum<T> wave_prefix_sum(T value) {
  if constexpr (kLanes == 1) {
    return {T{}, value};
  } else {
    const PrefixSum<T> half = wave_prefix_sum<kLanes / 2>(value);
    const T other = shuffle_xor<kLanes / 2>(half.total);
    return {threadIdx.x & kLanes / 2 ? other + half.before : half.before, half.total + other};
  }
}

// `partial` is shared memory with an entry per wave; a barrier must come between this and its next
// use.
template <class T>
AL_DEVICE PrefixSum<T> block_prefix_sum(T value, T* partial) {
  const int waves = blockDim.x / kWaveSize;
  const PrefixSum<T> lanes = wave_prefix_sum(value);
  if (lane_id() == 0) partial[wave_id()] = lanes.total;
  sync_block();
  const T of_wave = lane_id() < waves ? partial[lane_id()] : T{};
  if constexpr (std::is_integral_v<T> && sizeof(T) == 4) {
    return {T(wave_total(lane_id() < wave_id() ? of_wave : 0) + lanes.before),
            T(wave_total(of_wave))};
  } else {
    const PrefixSum<T> all = wave_prefix_sum(of_wave);
    return {shuffle(all.before, wave_id()) + lanes.before, all.total};
  }
}

}  // namespace aiter_like
