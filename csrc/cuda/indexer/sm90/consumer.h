// A consumer warpgroup of Hopper's indexer.
//
// The rows of a wgmma are 64 keys, and its columns the heads of up to four tokens. Every 8 columns
// are dealt out evenly to the tokens, so all of a lane's columns belong to one of them. With four
// tokens a lane sums whole scores by itself, from weights that stay in its registers.
//
// The two consumers take different tokens of a tile against the same stages. If one could hold them
// all, as in decode, one takes the ring's even stages and the other its odd ones.
#pragma once

#include "indexer/sm90/mxfp4.h"

namespace aiter_like {

template <int kHeads, bool kIsFp4>
class Sm90IndexerConsumer {
 public:
  using Shared = Sm90IndexerShared<kHeads>;

  AL_DEVICE Sm90IndexerConsumer(const Sm90IndexerParams& p, Shared& shared, int index)
      : p_(p), shared_(shared), index_(index) {}

  AL_DEVICE void run() {
    bool shared_keys = true;
    for (PipelineState<Shared::kItems> at;; at.advance()) {
      Work& work = shared_.work[at.stage];
      work.full.wait(at.parity);
      const int stages = uniform(work.item.stages), tile_tokens = uniform(work.item.tokens);
      if (stages == 0) return;
      const bool shares_keys = tile_tokens > kMostTokens;
      // A parity means nothing for a stage until its last lap is known to be over.
      if (shares_keys && !shared_keys) ptx::sync_named<1, 2 * kWarpgroup>();
      shared_keys = shares_keys;
      const int part = shares_keys ? index_ : 0;
      const int tokens = Shared::wgmma_tokens(tile_tokens - part * kMostTokens);
      const auto queries = Descriptor::of(ptx::shared_address(shared_.queries[at.stage][part]));
      if (kIsFp4 && Shared::consumers_widen(tile_tokens)) {
        if (kHeads == 64 && tokens == 2)
          consume<kHeads == 64 ? 2 : Shared::kFewestTokens, kIsFp4>(work, queries, stages, false);
        else
          consume<Shared::kFewestTokens, kIsFp4>(work, queries, stages, false);
      } else if (tokens == Shared::kFewestTokens) {
        consume<Shared::kFewestTokens>(work, queries, stages, shares_keys);
      } else if (tokens == kMostTokens) {
        consume<kMostTokens>(work, queries, stages, shares_keys);
      } else if constexpr (kHeads == 64) {
        consume<2>(work, queries, stages, shares_keys);
      }
      ptx::mbarrier_arrive(work.empty.address());
      stages_ = (stages_ + stages) % (2 * kStages);
    }
  }

 private:
  using Work = typename Shared::Work;
  static constexpr int kKeys = Shared::kKeys, kStages = Shared::kStages;
  static constexpr int kMostTokens = Shared::kMostTokens;
  static_assert(Shared::kConsumers == 2 && kStages % 2 == 0);

  template <int kTokens, bool kWidens = false>
  AL_DEVICE void consume(const Work& work, Descriptor queries, int stages, bool shares_keys) {
    constexpr int kLanes = 4 / kTokens, kLaneHeads = kHeads / kLanes;  // that share a token
    const int token = (shares_keys ? index_ * kMostTokens : 0) + lane_id() % 4 / kLanes;
    const VisibleKeys visible = lane_id() % kLanes ? VisibleKeys{} : work.visible[token];
    Array<Floats<2>, kLaneHeads / 2> weights;
    Floats<2> zeros{};  // or NaN, if a weight is
    AL_UNROLL
    for (int i = 0; i < kLaneHeads / 2; ++i) {
      weights[i] = widen(load<2>(&work.weights[token][(i * kLanes + lane_id() % kLanes) * 2]));
      zeros = zeros + weights[i] * 0.f;
    }

    const int step = shares_keys ? 1 : 2, lead = shares_keys ? 0 : (stages_ ^ index_) & 1;
    const int row = wave_id() % 4 * 16 + AccumulatorLayout::row(0);
    const int first_key = work.item.first_key + lead * kKeys + row;
    float* out = p_.out.at<float>(work.item.first_token + token) + first_key;
    uint32_t position = first_key - visible.begin;
    const uint32_t length = visible.end - visible.begin;
    const uint32_t box_bits[] = {1u << (row >> p_.log2_box_rows),
                                 1u << ((row + 8) >> p_.log2_box_rows)};
    uint32_t stage = (stages_ + lead) % kStages, parity = (stages_ + lead) / kStages % 2;
    AL_NO_UNROLL
    for (int left = stages - lead; left > 0; left -= step) {
      const auto keys = Descriptor::of(ptx::shared_address(&shared_.keys[stage]));
      StageBarriers& barriers = shared_.key_barriers[stage];
      barriers.full.wait(parity);
      if constexpr (kWidens) {
        const int key = wave_id() % 4 * 16 + lane_id() % 16;
        widen_mxfp4_key<2>(shared_.keys[stage], key, lane_id() / 16 * 2,
                           shared_.scales[stage][key]);
        ptx::fence_async_proxy();
        ptx::sync_named(2 + index_, kWarpgroup);
      }
      ptx::Accumulator<kTokens * kHeads> dots;
      ptx::wgmma_begin();
      AL_UNROLL
      for (int k = 0; k < kIndexerDim; k += 32)
        ptx::wgmma(fp8{}, dots, keys + k, queries + k, k > 0);
      ptx::wgmma_commit();
      const Floats<2> scales{shared_.scales[stage][row], shared_.scales[stage][row + 8]};
      const uint32_t found = shared_.boxes_found[stage];
      if ((stage += step) >= kStages) stage -= kStages, parity ^= 1;
      ptx::wgmma_wait<0>();
      ptx::pin(dots);
      ptx::mbarrier_arrive(barriers.empty.address());
      ptx::mbarrier_arrive(barriers.empty.address(), !shares_keys);  // for the other consumer

      Array<Floats<2>, 2> sums{zeros, zeros};
      AL_UNROLL
      for (int i = 0; i < kLaneHeads; ++i) {
        AL_UNROLL
        for (int r = 0; r < 2; ++r)
          ptx::add_unless_negative(sums[r][i % 2], dots[r][i], weights[i / 2][i % 2]);
      }
      AL_UNROLL
      for (int r = 0; r < 2; ++r) {
        const float score = subwarp_reduce<kLanes>(sums[r][0] + sums[r][1], Sum{}) * scales[r];
        ptx::store_if(out + 8 * r, found & box_bits[r] ? score : -kInfinity,
                      position + 8 * r < length);
      }
      out += step * kKeys, position += step * kKeys;
    }
  }

  const Sm90IndexerParams& p_;
  Shared& shared_;
  const int index_;
  uint32_t stages_ = 0;  // so far, in two laps of the ring
};

}  // namespace aiter_like
