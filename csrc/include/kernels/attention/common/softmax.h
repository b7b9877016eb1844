// Softmax over keys that arrive a tile at a time, and over results that arrive a split at a time.
#pragma once

#include "kernels/common/packed.h"
#include "kernels/common/reduce.h"
#include "params/schedule.h"

namespace aiter_like {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

template <int kCount>
AL_DEVICE float largest(const Floats<kCount>& scores) {
  float top = scores[0];
  AL_UNROLL
  for (int i = 1; i < kCount; ++i) top = fmaxf(top, scores[i]);
  return top;
}

struct SoftmaxResult {
  float lse;     // natural log; -inf if no key was visible
  float factor;  // normalises the accumulated values
};

// P may reach 2^kHeadroom before `row_max` follows the scores, so the output is seldom rescaled.
constexpr int kHeadroom = 8;

// One query row. Its scores lie in several lanes, which Layout::row_reduce joins.
template <class Layout>
struct OnlineSoftmax {
  float row_max = -kInfinity;  // unscaled, and up to kHeadroom behind the true maximum
  float row_sum = 0;           // of this lane's part of P

  // Turns unscaled scores into P. Returns the factor for everything accumulated so far.
  template <int kCount>
  AL_DEVICE float update(Floats<kCount>& scores, float scale_log2) {
    const float factor = update_max(largest(scores), scale_log2);
    exponentiate(scores, scale_log2);
    return factor;
  }

  // Moves `row_max` if this lane's or another's largest score requires it, and returns that factor.
  AL_DEVICE float update_max(float top, float scale_log2) {
    top = Layout::row_reduce(top, Max{});
    float factor = 1;
    if (must_rescale(top, scale_log2)) {
      factor = fast_exp2((row_max - top) * scale_log2);
      row_max = top;
    }
    row_sum *= factor;
    return factor;
  }

  AL_DEVICE bool must_rescale(float top, float scale_log2) const {
    return (top - row_max) * scale_log2 > kHeadroom;
  }

  // Turns scores into P, with `row_max` where it is.
  template <int kCount>
  AL_DEVICE void exponentiate(Floats<kCount>& scores, float scale_log2) {
    // Subtracting before scaling is exact near the maximum, however large the scores are.
    const float origin = row_max == -kInfinity ? 0 : row_max;
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2((scores[i] - origin) * scale_log2);
      row_sum += scores[i];
    }
  }

  AL_DEVICE SoftmaxResult finish(float score_scale, float value_scale = 1) const {
    const float total = Layout::row_reduce(row_sum, Sum{});
    if (total == 0) return {-kInfinity, 0};
    return {fmaf(fast_log2(total), kLn2, row_max * score_scale),
            fast_reciprocal(total) * value_scale};
  }
};

// A tile's P for one row, on the bet that `row_max` need not move. That saves the search for the
// maximum. If the bet fails in any lane, the wave calls OnlineSoftmax::update on the same scores.
template <int kLaneKeys>
struct SpeculativeSoftmax {
  float origin;  // row_max * scale_log2
  float sum;

  AL_DEVICE float exponentiate(float score, float scale_log2, bool is_first) {
    const float p = fast_exp2(fmaf(score, scale_log2, -origin));
    sum = is_first ? p : sum + p;
    return p;
  }

  // Up to 1024, the rounding of `origin` is harmless.
  AL_DEVICE bool fails() const { return !(fabsf(origin) <= 1024) | (sum > kLaneKeys << kHeadroom); }
};

// What is left of the output when a sink takes its share of the softmax.
AL_DEVICE float share_beside_sink(const Sinks& sinks, int head, float lse) {
  if (!sinks || lse == -kInfinity) return 1;
  const void* const at = sinks.from(head).data;
  const float sink = sinks.dtype == DType::kF32    ? *static_cast<const float*>(at)
                     : sinks.dtype == DType::kBF16 ? widen(*static_cast<const bf16*>(at))
                                                   : widen(*static_cast<const fp16*>(at));
  return fast_reciprocal(1 + fast_exp2((sink - lse) * kLog2E));
}

// Some columns of a weighted mean of normalised results. An empty part's values are never used.
template <int kCount>
struct RunningMerge {
  float top = -kInfinity, sum = 0;
  Floats<kCount> values{};

  AL_DEVICE void add(float lse, const Floats<kCount>& part) {
    if (lse == -kInfinity) return;
    const float new_top = fmaxf(top, lse);
    const float old_weight = fast_exp2((top - new_top) * kLog2E);
    const float weight = fast_exp2((lse - new_top) * kLog2E);
    values = values * old_weight + part * weight;
    sum = sum * old_weight + weight;
    top = new_top;
  }

  // Several parts at once, which leaves no chain of dependent steps. `part(i)` is a RunningMerge,
  // whose values are finite if it is empty.
  template <int kParts, class Part>
  AL_DEVICE void add_all(const Floats<kParts>& tops, Part part) {
    const float new_top = fmaxf(top, largest(tops));
    const float origin = new_top == -kInfinity ? 0 : new_top;
    const float old_weight = fast_exp2((top - origin) * kLog2E);
    top = new_top, sum *= old_weight, values = values * old_weight;
    AL_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const float weight = fast_exp2((tops[i] - origin) * kLog2E);
      const RunningMerge other = part(i);
      sum += other.sum * weight, values = values + other.values * weight;
    }
  }

  AL_DEVICE float lse() const { return sum == 0 ? -kInfinity : fmaf(fast_log2(sum), kLn2, top); }

  AL_DEVICE Floats<kCount> result(const Sinks& sinks, int head) const {
    return values * (sum == 0 ? 0 : fast_reciprocal(sum) * share_beside_sink(sinks, head, lse()));
  }
};

}  // namespace aiter_like
