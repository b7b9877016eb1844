// Q K and P V for a decoding warp, on an e4m3 cache with a scale for each row. A key's scale
// multiplies its score, and a value's its P.
#pragma once

#include <ptx/words.h>

#include "attention/decode_mma.h"
#include "kernels/attention/common/softmax.h"

namespace aiter_like {

template <int kBytes>
struct ScaledRows : CachedRows<kBytes> {
  static constexpr int kRows = CachedRows<kBytes>::kRows;

  float scales[kRows];

  // Lane l brings the addresses of row l and its scale, or null. Rows are aligned to only 4 bytes.
  AL_DEVICE void start_filling(const char* source, const char* source_scale, int width) {
    const int my_row = lane_id() / 8, mine = lane_id() % 8;
    Array<const char*, kRows / 4> from;  // all first, since shuffles would queue behind copies
    AL_UNROLL
    for (int row = 0; row < kRows; row += 4) from[row / 4] = shuffle(source, row + my_row);
    AL_UNROLL
    for (int row = 0; row < kRows; row += 4) {
      AL_UNROLL
      for (int at = 0; at < kBytes; at += 32) {
        ptx::copy_4_async(this->address(row, at / 16, my_row, mine / 4) + mine % 4 * 4,
                          from[row / 4] + mine * 4 + at, from[row / 4] && mine * 4 + at < width);
      }
    }
    ptx::copy_4_async(ptx::shared_address(&scales[lane_id()]), source_scale, source);
  }

  // In the layout of scores.
  AL_DEVICE Floats<8> lane_scales() const {
    Array<Packed<float, 2>, 4> pairs;
    AL_UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = load<2>(scales + i * 8 + AccumulatorLayout::lane_key());
    return bit_cast<Floats<8>>(pairs);
  }
};

template <class X, int kKeyDim, int kValueDim>
struct DecodeMmaRowScales : DecodeMmaFp8<X, kKeyDim, kValueDim, E4M3ToFp16> {
  using Base = DecodeMmaFp8<X, kKeyDim, kValueDim, E4M3ToFp16>;
  using Keys = ScaledRows<kKeyDim>;
  using Values = ScaledRows<kValueDim>;
  using Scores = typename Base::Scores;

  // What the output is in units of: a power of two that no value's scale so far reaches. That keeps
  // P in fp16's range.
  float unit = 0x1p-100f;

  AL_DEVICE Scores scores(const Keys& keys, auto query) const {
    const Scores sums = Base::scores(keys, query);
    const Floats<8> scales = keys.lane_scales();
    return {sums[0] * scales, sums[1] * scales};
  }

  static AL_DEVICE Scores to_probs(const Scores& scores) { return scores; }

  AL_DEVICE void add(typename Base::Output& out, const Scores& probs, const Values& values) {
    Floats<8> scales = values.lane_scales();
    if (ballot(max_abs(scales) >= unit)) [[unlikely]] {
      const float top = subwarp_reduce<4>(max_abs(scales), Max{});
      const float larger = 2 * bit_cast<float>(bit_cast<uint32_t>(top) & 0x7F800000);
      const float factor = unit * fast_reciprocal(larger);
      out = {out[0] * factor, out[1] * factor}, unit = larger;
    }
    scales = scales * (kBoost * fast_reciprocal(unit));
    Base::add(out, Base::to_probs({probs[0] * scales, probs[1] * scales}), values);
  }

  AL_DEVICE void finish(typename Base::Output& out) const {
    out = {out[0] * (unit / kBoost), out[1] * (unit / kBoost)};
  }

 private:
  static constexpr float kBoost = 1 << (15 - kHeadroom);
};

}  // namespace aiter_like
