// Chooses and weighs each token's experts.
//
// A wave takes a token, whose experts are dealt out to its lanes as keys: integers in the order of
// their worth. Each choice is then two maxima over the wave, for the key and for the lowest id that
// has it. Bound by latency for few tokens, and by instructions for many.
#pragma once

#include "kernels/common/chunk.h"
#include "kernels/common/reduce.h"
#include "params/routing.h"

namespace aiter_like {

template <int kMostExperts>
struct Route {
  static constexpr int kWaves = 4, kThreads = kWaves * kWaveSize;
  static constexpr int kCount = kMostExperts / kWaveSize;
  static constexpr uint32_t kOut = 0, kNan = 1;  // keys below those of all numbers
  using Keys = Array<uint32_t, kCount>;

  struct Token {
    float scores[kMostExperts];
    uint32_t keys[kMostExperts + kMaxExpertGroups];  // with a gap after each group, for the banks
  };

  struct Shared {
    Token of_wave[kWaves];
  };

  static void launch(const RoutingParams& p, const Stream& stream) {
    launch_kernel<Route>({ceil_div(p.tokens, kWaves)}, p, stream);
  }

  static AL_DEVICE int expert(int i) { return i * kWaveSize + lane_id(); }

  static AL_DEVICE uint32_t key_of(float x) {
    const int bits = bit_cast<int>(x + 0.f);  // which has no -0
    return x != x ? kNan : bits ^ (bits >> 31 | 0x80000000);
  }

  static AL_DEVICE float value_of(uint32_t key) {
    return bit_cast<float>(key ^ (int(~key) >> 31 | 0x80000000));
  }

  using Two = Array<uint32_t, 2>;

  struct BestTwo {
    AL_DEVICE Two operator()(Two a, Two b) const {
      return {max(a[0], b[0]), max(min(a[0], b[0]), max(a[1], b[1]))};
    }
  };

  // A few lanes share a group, and find its two best keys.
  static AL_DEVICE void keep_best_groups(const RoutingParams& p, Keys& keys, Token& token) {
    const int log2_lanes = __clz(2 * p.groups - 1) - __clz(kWaveSize), lanes = 1 << log2_lanes;
    const int group = lane_id() >> log2_lanes, size = p.group_size.divisor;
    Array<int, kCount> groups;
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      groups[i] = min(p.group_size.div(expert(i)), p.groups - 1);
      token.keys[expert(i) + groups[i]] = keys[i];
    }
    sync_wave();

    Two best{};
    if (group < p.groups) {
      for (int i = lane_id() % lanes; i < size; i += lanes)
        best = BestTwo{}(best, {token.keys[group * (size + 1) + i], kOut});
    }
    best = subwarp_reduce<kWaveSize / 2>(best, BestTwo{}, lanes);
    const uint32_t worth =
        p.bias && size > 1 ? key_of(value_of(best[0]) + value_of(best[1])) : best[0];
    int rank = 0;
    for (int other = 0; other < p.groups; ++other) {
      const uint32_t theirs = shuffle(worth, other << log2_lanes);
      rank += theirs > worth || (theirs == worth && other < group);
    }
    const LaneMask kept = ballot(rank < p.top_groups);
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (!(kept >> (groups[i] << log2_lanes) & 1)) keys[i] = kOut;
    }
  }

  // Lane k gets the k-th best.
  static AL_DEVICE int choose(const RoutingParams& p, Keys keys) {
    int mine = 0;
    AL_NO_UNROLL
    for (int k = 0; k < p.top_k; ++k) {
      uint32_t best = keys[0];
      AL_UNROLL
      for (int i = 1; i < kCount; ++i) best = max(best, keys[i]);
      const uint32_t overall = wave_max(best);
      int first = kCount - 1;
      AL_UNROLL
      for (int i = kCount - 2; i >= 0; --i) first = keys[i] == best ? i : first;
      const int chosen = ~wave_max(best == overall ? ~expert(first) : 0);
      if (lane_id() == k) mine = chosen;
      AL_UNROLL
      for (int i = 0; i < kCount; ++i) keys[i] = expert(i) == chosen ? kOut : keys[i];
    }
    return mine;
  }

  static AL_DEVICE void run(const RoutingParams& p, Shared& shared) {
    constexpr float kLog2E = 1.44269504f;
    const int row = blockIdx.x * kWaves + wave_id();
    if (row >= p.tokens) return;
    Token& token = shared.of_wave[wave_id()];
    const auto within = [&](int i) { return min(expert(i), p.experts - 1); };
    const bool is_padding = p.is_padding && *p.is_padding.at(row);
    Floats<kCount> worth{}, scores;
    if (p.bias)
      worth = load_any_floats<kCount>(p.bias.dtype, [&](int i) { return p.bias.at(within(i)); });
    const auto logits =
        load_any_floats<kCount>(p.logits.dtype, [&](int i) { return p.logits.at(row, within(i)); });
    if (p.is_softmax) {
      float top = logits[0];
      AL_UNROLL
      for (int i = 1; i < kCount; ++i) top = fmaxf(top, logits[i]);
      top = value_of(wave_max(key_of(top)));
      AL_UNROLL
      for (int i = 0; i < kCount; ++i)
        scores[i] = expert(i) < p.experts ? fast_exp2((logits[i] - top) * kLog2E) : 0;
      if (p.bias || !p.renormalizes)
        scores = scores * fast_reciprocal(wave_reduce(sum(scores), Sum{}));
    } else {
      AL_UNROLL
      for (int i = 0; i < kCount; ++i)
        scores[i] = fast_reciprocal(1 + fast_exp2(-kLog2E * logits[i]));
    }

    // Without a bias the logits have the scores' order, and no ties that rounding makes.
    Keys keys;
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      keys[i] = expert(i) < p.experts ? key_of(p.bias ? scores[i] + worth[i] : logits[i]) : kOut;
      token.scores[expert(i)] = scores[i];
    }
    if (p.top_groups < p.groups) keep_best_groups(p, keys, token);
    const int id = choose(p, keys), k = lane_id();
    sync_wave();
    float weight = k < p.top_k ? token.scores[id] : 0;
    if (p.renormalizes) {
      const float total = subwarp_reduce<kMaxChoices>(weight, Sum{}, 2 * p.top_k - 1);
      weight *= fast_reciprocal(total + 1e-20f);
    }
    if (k >= p.top_k) return;
    *p.weights.at<float>(row, k) = is_padding ? 0 : weight * p.scale;
    int* const to = p.expert_ids.at<int>(row, k);
    to[0] = is_padding ? -1 : id;
    if (p.expert_ids.dtype == DType::kI64) to[1] = -is_padding;
  }
};

}  // namespace aiter_like
