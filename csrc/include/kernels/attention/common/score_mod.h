// The score modifier policy: the soft cap, then ALiBi. Both come before the mask.
#pragma once

#include "kernels/attention/common/tile.h"

namespace aiter_like {

template <Features kHas>
struct ScoreMod {
  static AL_DEVICE bool is_active(const AttentionCore& p) { return has_cap(p) || has_alibi(p); }

  // Changes one row's scores for the keys from `first_key` on. They are still to be multiplied by
  // `scale`, before and after.
  template <class Layout, int kCount>
  static AL_DEVICE void apply(const auto& p, const CtaTile& tile, int row, int first_key,
                              float scale, Floats<kCount>& scores) {
    if (has_cap(p)) cap(scores, scale, p.soft_cap);
    if (!has_alibi(p)) return;
    const float slope = p.alibi_slopes[tile.query(p, row).head] * fast_reciprocal(scale);
    const int distance = first_key + Layout::lane_key() - tile.position(p, row);
    AL_UNROLL
    for (int i = 0; i < kCount; ++i)
      scores[i] = fmaf(slope, float(distance + Layout::key(i)), scores[i]);
  }

 private:
  static AL_DEVICE bool has_cap(const AttentionCore& p) {
    return (kHas & kAnySoftCap) && p.soft_cap > 0;
  }
  static AL_DEVICE bool has_alibi(const AttentionCore& p) {
    return (kHas & kAlibi) && p.alibi_slopes;
  }

  // tanh comes from an exponential, and near 0 under a large cap from its series.
  template <int kCount>
  static AL_DEVICE void cap(Floats<kCount>& scores, float scale, float limit) {
    const float inward = scale * fast_reciprocal(limit), outward = fast_reciprocal(inward);
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float x = scores[i] * inward, square = x * x;
      const float growth = fast_exp2(scores[i] * (2 * kLog2E * inward));
      const float far = fmaf(-2 * outward, fast_reciprocal(1 + growth), outward);
      const float near = scores[i] * fmaf(square, fmaf(square, 2.f / 15, -1.f / 3), 1.f);
      scores[i] = (kHas & kLargeSoftCap) && square < 0.01f ? near : far;
    }
  }
};

}  // namespace aiter_like
