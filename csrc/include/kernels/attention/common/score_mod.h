// The score modifier policy: the soft cap, then ALiBi, then the caller's bias. All come before the
// mask. Scores are still to be multiplied by `scale`, before and after.
#pragma once

#include "kernels/attention/common/tile.h"

namespace aiter_like {

template <Features kHas>
struct ScoreMod {
  static AL_DEVICE bool has_cap(const AttentionCore& p) {
    return (kHas & kAnySoftCap) && p.soft_cap > 0;
  }

  static AL_DEVICE bool has_alibi(const auto& p) {
    if constexpr (kHas & kBias) return bool(p.alibi.slopes);
    return false;
  }

  static AL_DEVICE bool has_bias(const auto& p) {
    if constexpr (kHas & kBias) return bool(p.bias);
    return false;
  }

  static AL_DEVICE bool is_active(const auto& p) {
    return has_cap(p) || has_alibi(p) || has_bias(p);
  }

  // Changes kCount of one row's scores from `first` on, by default all. They are for the keys from
  // `first_key` on.
  template <class Layout, int kCount = 0, int kScores>
  static AL_DEVICE void apply(const auto& p, const CtaTile& tile, int row, int first_key,
                              float scale, Floats<kScores>& scores, int first = 0) {
    constexpr int kEach = kCount ? kCount : kScores;
    if (has_cap(p)) cap<kEach>(scores, scale, p.soft_cap, first);
    if constexpr (kHas & kBias) {
      if (has_alibi(p)) add_alibi<Layout, kEach>(p, tile, row, first_key, scale, scores, first);
      if (has_bias(p)) add_bias<Layout, kEach>(p, tile, row, first_key, scale, scores, first);
    }
  }

  // tanh comes from an exponential, and near 0 under a large cap from its series.
  template <int kCount>
  static AL_DEVICE void cap(auto& scores, float scale, float limit, int first = 0) {
    const float inward = scale * fast_reciprocal(limit), outward = fast_reciprocal(inward);
    AL_UNROLL
    for (int i = first; i < first + kCount; ++i) {
      const float x = scores[i] * inward, square = x * x;
      const float growth = fast_exp2(scores[i] * (2 * kLog2E * inward));
      const float far = fmaf(-2 * outward, fast_reciprocal(1 + growth), outward);
      const float near = scores[i] * fmaf(square, fmaf(square, 2.f / 15, -1.f / 3), 1.f);
      scores[i] = (kHas & kLargeSoftCap) && square < 0.01f ? near : far;
    }
  }

  static AL_DEVICE float alibi_slope(const auto& p, const CtaTile& tile, int row) {
    return *p.alibi.slopes.template at<float>(max(tile.request, 0), tile.query(p, row).head);
  }

  template <class Layout, int kCount>
  static AL_DEVICE void add_alibi(const auto& p, const CtaTile& tile, int row, int first_key,
                                  float scale, auto& scores, int first = 0) {
    add_distances<Layout, kCount>(alibi_slope(p, tile, row) * fast_reciprocal(scale),
                                  first_key + Layout::lane_key() - tile.position(p, row),
                                  p.alibi.is_symmetric, scores, first);
  }

  // `start` is how far this lane's first key lies ahead of the query.
  template <class Layout, int kCount>
  static AL_DEVICE void add_distances(float slope, float start, bool is_symmetric, auto& scores,
                                      int first) {
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float distance = start + Layout::key(i);
      scores[first + i] =
          fmaf(slope, is_symmetric ? -fabsf(distance) : distance, scores[first + i]);
    }
  }

  // The address of a row's bias for key 0, or null if it has none. The tile's last row stands in
  // for those after it.
  static AL_DEVICE const char* bias_row(const auto& p, const CtaTile& tile, int row) {
    if (tile.keys == 0) return nullptr;
    if (tile.tokens > p.bias.queries || tile.keys > p.bias.columns)
      return p.bias.too_small.report(), nullptr;
    const auto [token, head] = tile.query(p, min(row, tile.rows - 1));
    return p.bias.row(tile, token, head);
  }

  template <class Layout, int kCount>
  static AL_DEVICE void add_bias(const auto& p, const CtaTile& tile, int row, int first_key,
                                 float scale, auto& scores, int first = 0) {
    const char* const bias = bias_row(p, tile, row);
    if (!bias) return;
    const float factor = fast_reciprocal(scale);
    const uint32_t mine = first_key + Layout::lane_key();
    const auto* const wide = reinterpret_cast<const float*>(bias) + mine;
    const auto* const narrow =
        reinterpret_cast<const typename std::remove_cvref_t<decltype(p)>::Element*>(bias) + mine;
    const bool is_wide = p.bias.rows.dtype == DType::kF32;
    const auto add = [&](auto bias_of) {
      AL_UNROLL
      for (int i = 0; i < kCount; ++i)
        scores[first + i] = fmaf(bias_of(Layout::key(i)), factor, scores[first + i]);
    };
    if (first_key + round_up(Layout::key(kCount - 1) + 1, 16) > tile.keys) [[unlikely]] {
      add([&](int i) {
        return i >= tile.keys - int(mine) ? 0 : is_wide ? wide[i] : widen(narrow[i]);
      });
    } else if (is_wide) {
      add([&](int i) { return wide[i]; });
    } else {
      add([&](int i) { return widen(narrow[i]); });
    }
  }
};

}  // namespace aiter_like
