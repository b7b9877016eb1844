// The indexer on Hopper, for e4m3 queries: TMA, and fp8 wgmma.
//
// A persistent CTA has a scheduler warp, two producer warps that bring keys, a warp that writes
// -inf wherever a token sees no key, and two consumer warpgroups that write the rest.
#pragma once

#include <algorithm>
#include <bit>

#include "host/packed_pages.h"
#include "indexer/sm90/consumer.h"
#include "indexer/sm90/producer.h"
#include "indexer/sm90/scheduler.h"
#include "indexer/sm90/unseen.h"

namespace aiter_like {

// A box has the 8 rows over which the swizzle repeats, and the tiles' costs are summed in 32 bits.
inline bool suits_sm90_indexer(const IndexerParams& p) {
  const Requests& all = p.requests;
  const bool has_q_boxes = p.q.dtype == DType::kE4M3 && has_16_byte_rows(p.q) &&
                           all.heads.divisor % 8 == 0 && p.q.byte_stride[0] && p.q.byte_stride[1];
  const bool has_k_boxes =
      p.quantized.dtype != DType::kE4M3Fnuz && p.is_aligned && !p.quantized.is_preshuffled &&
      (p.is_ragged() ? p.quantized.byte_stride[1]
                     : p.quantized.byte_stride[0] && p.page_size.divisor % 8 == 0);
  return has_q_boxes && has_k_boxes && all.tokens > 0 && p.most_keys > 0 &&
         all.batch + int64_t{all.tokens} * (p.width / 64 + 16) < kMaxCount;
}

// MXFP4 keys have an instance of their own: beside their code, a small fp8 batch took 1 µs longer.
template <int kHeads, bool kIsFp4 = false>
struct Sm90Indexer {
  using Params = Sm90IndexerParams;
  using Shared = Sm90IndexerShared<kHeads>;
  using Scheduler = Sm90IndexerScheduler<kHeads>;
  static constexpr int kThreads = Shared::kThreads, kConsumers = Shared::kConsumers;
  static constexpr int kRegisters = 65536 / kThreads / 8 * 8;
  static constexpr bool kStartsEarly = true;

  static void launch(const IndexerParams& p, const Stream& stream) {
    constexpr int kPrefetchedKeys = 256;  // by each CTA; measured on an H200
    const Requests& all = p.requests;
    const int page_size = p.page_size.divisor, heads = all.heads.divisor;
    Params params{p};
    params.log2_box_rows =
        std::countr_zero(unsigned(Shared::kKeys | (p.is_ragged() ? 0 : page_size)));
    params.page_bytes = page_size * uint32_t(kIsFp4 ? mxfp4_bytes(kIndexerDim) : kIndexerDim + 4);
    if (!kIsFp4)
      params.k_map =
          ptx::tensor_map(stream.device, p.quantized.data, kIndexerDim / 2,
                          {{page_size, p.quantized.byte_stride[1], 1 << params.log2_box_rows},
                           {p.pages.size, p.quantized.byte_stride[0], 1}});
    const int most = Shared::wgmma_tokens(p.is_ragged() || all.qo_indptr ? all.tokens : 1);
    for (int tokens = Shared::kFewestTokens; tokens <= most; tokens *= 2) {
      const int run = 8 / tokens;
      params.q_maps[tokens / 2] =
          ptx::tensor_map(stream.device, p.q.data, kIndexerDim / 2,
                          {{run, p.q.byte_stride[1], run},
                           {all.tokens, p.q.byte_stride[0], tokens},
                           {heads / run, run * p.q.byte_stride[1], kHeads / run}});
    }
    params.most_wgmma_tokens = most;
    params.tiles = Scheduler::Tile::count(p);
    params.tiles_per_thread = ceil_div(params.tiles, kThreads);
    params.request_pages = FastDiv::by(ceil_div(int64_t{p.most_keys}, page_size));
    if (const int64_t pages = int64_t{all.batch} * params.request_pages.divisor;
        pages < kMaxCount) {
      params.block_pages = ceil_div(pages, stream.compute_units);
      params.prefetched_pages = std::min(params.block_pages, kPrefetchedKeys / page_size);
    }
    launch_kernel<Sm90Indexer>({stream.compute_units}, params, stream);
  }

  // The scheduler's loads depend on one another, so the small inputs are all prefetched.
  static AL_DEVICE void prefetch_inputs(const Params& p, int thread) {
    constexpr int kApart = 8;
    const Requests& all = p.requests;
    const auto prefetch = [&](const Indices& indices, int count) {
      if (indices && thread * kApart < count) ptx::prefetch_to_l2(indices.at(thread * kApart));
    };
    prefetch(all.kv_lens, all.batch), prefetch(all.qo_indptr, all.batch + 1);
    prefetch(p.key_begins, all.tokens), prefetch(p.key_ends, all.tokens);
    const auto [token, head] = all.heads.divmod(thread);
    if (token >= all.tokens || p.is_ragged()) return;
    ptx::prefetch_to_l2(p.q.at(token, head));
    if (head % kApart == 0) ptx::prefetch_to_l2(p.weights.at(token, head));
  }

  // So are a CTA's first keys, which keeps memory busy during the schedule. It takes those that it
  // would read if all requests were full. Any more would hold up its own loads, which queue behind.
  static AL_DEVICE void prefetch_keys(const Params& p, int thread) {
    if (thread >= p.prefetched_pages) return;
    const int page_size = p.page_size.divisor;
    const auto [request, nth] = p.request_pages.divmod(blockIdx.x * p.block_pages + thread);
    if (request >= p.requests.batch) return;
    const int64_t keys = p.requests.kv_lens[request];
    const int64_t page = load_index(p.page_table.at(request, nth), p.page_table.dtype);
    if ((nth * page_size < keys) & (uint64_t(page) < uint64_t(p.pages.size)))
      ptx::prefetch_run_to_l2(p.quantized.at(page, 0), p.page_bytes);
  }

  // Each warp initialises a few, since that instruction serves one lane at a time.
  static AL_DEVICE void init_barriers(const Params& p, Shared& shared, int warp) {
    static_assert(Shared::kStages + Shared::kItems <= kThreads / kWaveSize);
    if (warp < Shared::kStages) {
      shared.key_barriers[warp].full.init(1 + kWaveSize);
      shared.key_barriers[warp].empty.init(kConsumers * kWarpgroup);
    } else if (warp < Shared::kStages + Shared::kItems) {
      auto& work = shared.work[warp - Shared::kStages];
      work.published.init(1), work.full.init(1 + 2 * kWaveSize);
      work.empty.init(kConsumers * kWarpgroup + Shared::kProducers * kWaveSize);
      const bool is_for_keys = warp % 2 && !kIsFp4;
      ptx::prefetch_tensor_map(is_for_keys ? p.k_map : p.q_maps[p.most_wgmma_tokens / 2]);
    }
    ptx::fence_async_proxy();
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const int warp = uniform(wave_id());
    if (ptx::elect_one()) init_barriers(p, shared, warp);
    if (warp > 0 && warp < 4)
      prefetch_inputs(p, (threadIdx.x - kWaveSize) * gridDim.x + blockIdx.x);
    wait_for_prior_grid();
    if (warp >= 4) prefetch_keys(p, lane_id() * 4 * kConsumers + warp - 4);
    Scheduler scheduler(p, shared);
    if (warp < 4) {
      set_registers<kRegisters, 56>();
      if (warp == 0) {
        scheduler.run();
      } else if (warp <= Shared::kProducers) {
        Sm90IndexerProducer<kHeads, kIsFp4>(p, shared, warp - 1).run();
      } else {
        hide_unseen_keys(p);
      }
    } else {
      set_registers<kRegisters, 224>();
      Sm90IndexerConsumer<kHeads, kIsFp4>(p, shared, warp / 4 - 1).run();
    }
  }
};

}  // namespace aiter_like
