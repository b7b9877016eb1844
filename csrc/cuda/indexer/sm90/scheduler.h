// The scheduler warp of Hopper's indexer, which finds a CTA's work and loads the queries for it.
//
// Each tile of tokens has a cost. Laid end to end, the costs are cut into an equal share for each
// CTA, so a tile's keys may be split among several. Every CTA works that out for itself.
#pragma once

#include "indexer/sm90/shared.h"
#include "kernels/common/scan.h"

namespace aiter_like {

template <int kHeads>
class Sm90IndexerScheduler {
 public:
  using Shared = Sm90IndexerShared<kHeads>;
  using Tile = TokenTile<Shared::kTileTokens>;

  // The whole CTA does this, and may then use the barriers.
  AL_DEVICE Sm90IndexerScheduler(const Sm90IndexerParams& p, Shared& shared)
      : p_(p), shared_(shared) {
    const int first = threadIdx.x * p.tiles_per_thread;
    PricedTile tile{};
    int mine = 0;
    AL_NO_UNROLL
    for (int i = min(first + p.tiles_per_thread, p.tiles) - 1; i >= first; --i)
      tile = priced(i), mine += tile.cost;
    const auto [before, total] = block_prefix_sum(mine, shared.wave_costs);
    const int share = ceil_div(uint32_t(total), gridDim.x);
    begin_ = share * blockIdx.x, end_ = min(begin_ + share, total);
    if (before <= begin_ && begin_ < before + mine)
      shared.first = tile, shared.cost_before = before;
    sync_block();
  }

  AL_DEVICE void run() {
    if (uniform(begin_ < end_)) {
      PricedTile tile = shared_.first;
      for (int at = shared_.cost_before;; tile = priced(tile.index + 1)) {
        take_share(tile.tile, tile.cost, begin_ - at, end_ - at);
        if (uniform((at += tile.cost) >= end_)) break;
      }
    }
    Work& work = publish({});
    ptx::mbarrier_arrive(work.full.address(), lane_id() == 0);  // in the place of TMA
    hand_over(work);
  }

 private:
  using WorkItem = typename Shared::WorkItem;
  using Work = typename Shared::Work;
  using PricedTile = typename Shared::PricedTile;
  static constexpr int kKeys = Shared::kKeys, kTokens = Shared::kTileTokens;
  static constexpr int kMostTokens = Shared::kMostTokens;

  // In the time that one consumer takes for a stage: what an item costs the consumers to begin, and
  // what the next one costs this warp meanwhile. Measured on an H200.
  static constexpr int kItemCost = 3, kLeastCost = 10;

  // The cost is an estimate from two of the tokens.
  AL_DEVICE PricedTile priced(int index) const {
    const Tile tile = Tile::at(p_, index);
    if (tile.tokens == 0) return {tile, index, 1};
    const VisibleKeys last = tile.keys_of(p_, tile.tokens - 1);
    const VisibleKeys first = p_.is_ragged() ? tile.keys_of(p_, 0) : last;
    const int keys = max(first.end, last.end) - min(first.begin, last.begin);
    const int consumers = tile.tokens > kMostTokens ? 2 : 1;
    return {tile, index, max(kItemCost + ceil_div(keys, kKeys) * consumers, kLeastCost)};
  }

  // The share is from `from` to `to` in the tile's `cost`.
  AL_DEVICE void take_share(const Tile& tile, int cost, int from, int to) {
    const VisibleKeys visible = tile.keys_of(p_, lane_id() % kTokens);
    const int begin =
        -subwarp_reduce<kTokens>(visible.is_empty() ? -kMaxKeys : -visible.begin, Max{});
    const int end = subwarp_reduce<kTokens>(visible.is_empty() ? 0 : visible.end, Max{});
    const int stages = max(ceil_div(end, kKeys) - begin / kKeys, 0);
    const auto stage_at = [&](int place) {  // any rounding will do that all CTAs agree on
      return place >= cost ? stages
                           : min(int(max(place, 0) * fast_reciprocal(cost) * stages), stages);
    };
    const int first = stage_at(from), count = stage_at(to) - first;
    if (uniform(count) <= 0) return;
    Work& work =
        publish({tile.request_index, tile.first_token, tile.tokens, (begin / kKeys + first) * kKeys,
                 count, end, tile.tokens == tile.request.tokens});
    if (lane_id() < kTokens) work.visible[lane_id()] = visible;
    load_queries(work, uniform(tile.first_token), uniform(tile.tokens));
    at_.advance();
  }

  AL_DEVICE Work& publish(const WorkItem& item) {
    Work& work = shared_.work[at_.stage];
    work.empty.wait(at_.parity);
    if (lane_id() == 0) work.item = item;
    work.published.arrive_as_warp();
    return work;
  }

  // Heads past a token's last are zeros, and so are their weights.
  AL_DEVICE void load_queries(Work& work, int first_token, int tokens) const {
    const uint32_t full = work.full.address();
    const int first = Shared::wgmma_tokens(tokens);
    const int second = tokens > kMostTokens ? Shared::wgmma_tokens(tokens - kMostTokens) : 0;
    const auto& queries = shared_.queries[at_.stage];
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expecting(full, (first + second) * kHeads * kIndexerDim);
      ptx::tma_load(ptx::shared_address(queries[0]), p_.q_maps[first / 2], full, 0, 0, first_token,
                    0);
      if (second) {
        ptx::tma_load(ptx::shared_address(queries[1]), p_.q_maps[second / 2], full, 0, 0,
                      first_token + kMostTokens, 0);
      }
    }
    if (p_.weights.dtype == DType::kF32) {
      for_weights(work, first_token, tokens, [](float& to, const char* from) {
        ptx::copy_4_async(ptx::shared_address(&to), from);
      });
    } else {
      for_weights(work, first_token, tokens,
                  [&](float& to, const char* from) { to = load_weight(from, p_.weights.dtype); });
    }
    hand_over(work);
  }

  // A lane arrives once for its copies, and once for its stores.
  static AL_DEVICE void hand_over(Work& work) {
    ptx::arrive_after_copies(work.full.address());
    ptx::mbarrier_arrive(work.full.address());
  }

  template <class Copy>
  AL_DEVICE void for_weights(Work& work, int first_token, int tokens, Copy copy) const {
    const char* from = p_.weights.at(first_token, lane_id());
    AL_NO_UNROLL
    for (int token = 0; token < tokens; ++token, from += p_.weights.byte_stride[0]) {
      AL_UNROLL
      for (int head = 0; head < kHeads; head += kWaveSize) {
        float& to = work.weights[token][head + lane_id()];
        if (head + lane_id() >= p_.requests.heads.divisor) {
          to = 0;
        } else {
          copy(to, from + head * p_.weights.byte_stride[1]);
        }
      }
    }
  }

  const Sm90IndexerParams& p_;
  Shared& shared_;
  int begin_, end_;                                // this CTA's share of the costs
  PipelineState<Shared::kItems> at_{.parity = 1};  // a lap early, which finds every item free
};

}  // namespace aiter_like
