// Chooses and weighs each token's experts.
//
// A wave takes a token, whose experts are dealt out to its lanes as keys: integers in the order of
// their worth. Each choice is then two maxima over the wave, for the key and for the lowest id that
// has it. Bound by latency for few tokens, and by instructions for many.
//
// With fewer experts than a wave has lanes, a subwarp takes a token, and there are no groups.
#pragma once

#include "kernels/common/packed.h"
#include "kernels/common/reduce.h"
#include "params/routing.h"

namespace aiter_like {

template <int kMostExperts>
struct Route {
  static constexpr int kWaves = 4, kThreads = kWaves * kWaveSize;
  static constexpr int kLanes = kMostExperts < kWaveSize ? kMostExperts : kWaveSize;  // of a token
  static constexpr int kTokens = kThreads / kLanes, kCount = kMostExperts / kLanes;
  static constexpr int kMinBlocks = AL_HOPPER_KERNELS && kCount <= 4 ? 16 : 1;  // a full SM
  static constexpr uint32_t kOut = 0, kNan = 1;  // keys below those of all numbers
  using Keys = Array<uint32_t, kCount>;

  struct Token {
    float scores[kMostExperts];
    uint32_t keys[kMostExperts + kMaxExpertGroups];  // with a gap after each group, for the banks
  };

  struct Shared {
    Token tokens[kTokens];
  };

  static void launch(const RoutingParams& p, const Stream& stream) {
    launch_kernel<Route>({ceil_div(p.tokens, kTokens)}, p, stream);
  }

  static AL_DEVICE int lane() { return threadIdx.x % kLanes; }
  static AL_DEVICE int expert(int i) { return i * kLanes + lane(); }

  static AL_DEVICE uint32_t token_max(uint32_t word) {
    return kLanes == kWaveSize ? wave_max(word) : subwarp_reduce<kLanes>(word, Max{});
  }

  // A lane's values of a row. Nothing waits for their loads until `get` is called.
  struct PendingRow {
    Array<uint32_t, kCount> bits;

    static AL_DEVICE PendingRow fetch(const RoutingParams& p, const Strided<1>& row) {
      PendingRow pending;
      const auto fetch_as = [&]<class T>(T) {
        AL_UNROLL
        for (int i = 0; i < kCount; ++i)
          pending.bits[i] = *row.at<T>(min(expert(i), p.experts - 1));
      };
      row.dtype == DType::kF32 ? fetch_as(uint32_t{}) : fetch_as(uint16_t{});
      return pending;
    }

    AL_DEVICE Floats<kCount> get(DType dtype) const {
      if (dtype == DType::kF32) return bit_cast<Floats<kCount>>(bits);
      Floats<kCount> values;
      AL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const uint16_t half = bits[i];
        values[i] =
            dtype == DType::kBF16 ? widen(bit_cast<bf16>(half)) : widen(bit_cast<fp16>(half));
      }
      return values;
    }
  };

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

    constexpr int kAtOnce = 4;  // the compiler's own unrolling is several times the code
    const int end = group < p.groups ? size : 0;
    Two best{};
    AL_NO_UNROLL
    for (int first = lane_id() & (lanes - 1); first < end; first += kAtOnce * lanes) {
      AL_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        const int i = first + n * lanes;
        best = BestTwo{}(best, {i < end ? token.keys[group * (size + 1) + i] : kOut, kOut});
      }
    }
    best = subwarp_reduce<kWaveSize / 2>(best, BestTwo{}, lanes);
    uint32_t worth = p.bias && size > 1 ? key_of(value_of(best[0]) + value_of(best[1])) : best[0];
    AL_NO_UNROLL
    for (int n = 0; n < p.top_groups; ++n) {
      if (first_lane(ballot(worth == wave_max(worth))) >> log2_lanes == group) worth = kOut;
    }
    const LaneMask kept = ballot(worth == kOut);
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (!(kept >> (groups[i] << log2_lanes) & 1)) keys[i] = kOut;
    }
  }

  // Lane k gets the k-th best. Ids are inverted meanwhile, so that the lowest is the largest.
  static AL_DEVICE int choose(const RoutingParams& p, Keys keys) {
    int mine = 0;
    AL_NO_UNROLL
    for (int k = 0; k < p.top_k; ++k) {
      uint32_t best = keys[0];
      AL_UNROLL
      for (int i = 1; i < kCount; ++i) best = max(best, keys[i]);
      uint32_t first = ~expert(kCount - 1);
      AL_UNROLL
      for (int i = kCount - 2; i >= 0; --i) first = keys[i] == best ? ~expert(i) : first;
      const int chosen = token_max(best == token_max(best) ? first : 0);
      if (lane() == k) mine = chosen;
      AL_UNROLL
      for (int i = 0; i < kCount; ++i) keys[i] = ~expert(i) == chosen ? kOut : keys[i];
    }
    return ~mine;
  }

  static AL_DEVICE void run(const RoutingParams& p, Shared& shared) {
    constexpr float kLog2E = 1.44269504f;
    const int nth = threadIdx.x / kLanes, place = blockIdx.x * kTokens + nth;
    if (kLanes == kWaveSize && place >= p.tokens) return;
    // A spare subwarp still takes part in shuffles.
    const int row = kLanes == kWaveSize ? place : min(place, p.tokens - 1);
    Token& token = shared.tokens[nth];
    const auto pending_logits =
        PendingRow::fetch(p, {p.logits.at(row, 0), {p.logits.byte_stride[1]}, p.logits.dtype});
    const auto bias = p.bias ? PendingRow::fetch(p, p.bias) : PendingRow{};
    const bool is_padding = p.is_padding && *p.is_padding.at(row);
    const Floats<kCount> logits = pending_logits.get(p.logits.dtype);
    Floats<kCount> scores;
    if (p.is_softmax) {
      float top = logits[0];
      AL_UNROLL
      for (int i = 1; i < kCount; ++i) top = fmaxf(top, logits[i]);
      top = value_of(token_max(key_of(top)));
      AL_UNROLL
      for (int i = 0; i < kCount; ++i)
        scores[i] = expert(i) < p.experts ? fast_exp2((logits[i] - top) * kLog2E) : 0;
      if (p.bias || !p.renormalizes)
        scores = scores * fast_reciprocal(subwarp_reduce<kLanes>(sum(scores), Sum{}));
    } else {
      AL_UNROLL
      for (int i = 0; i < kCount; ++i)
        scores[i] = fast_reciprocal(1 + fast_exp2(-kLog2E * logits[i]));
    }

    // Without a bias the logits have the scores' order, and no ties that rounding makes.
    const Floats<kCount> worth = p.bias ? scores + bias.get(p.bias.dtype) : logits;
    Keys keys;
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      keys[i] = expert(i) < p.experts ? key_of(worth[i]) : kOut;
      token.scores[expert(i)] = scores[i];
    }
    if (kLanes == kWaveSize && p.top_groups < p.groups) keep_best_groups(p, keys, token);
    const int id = choose(p, keys), k = lane();
    sync_wave();
    float weight = k < p.top_k ? token.scores[id] : 0;
    if (p.renormalizes) {
      const float total = subwarp_reduce<kLanes>(weight, Sum{}, 2 * p.top_k - 1);
      weight *= fast_reciprocal(total + 1e-20f);
    }
    if (k >= p.top_k || row != place) return;
    *p.weights.at<float>(row, k) = is_padding ? 0 : weight * p.scale;
    int* const to = p.expert_ids.at<int>(row, k);
    to[0] = is_padding ? -1 : id;
    if (p.expert_ids.dtype == DType::kI64) to[1] = -is_padding;
  }
};

}  // namespace aiter_like
