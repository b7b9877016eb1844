// MLA on an fp8 or fp4 cache that TMA copies as it is. No widened or transposed copy is stored.
//
// The operands of both products are swapped, so keys and values are left operands, which wgmma can
// take from registers. Values are widened to fp16 there, so P is fp16 and its sums are fp32. With
// single scales the scores are fp8 products, and with group scales the keys are widened too.
//
// Two consumer warpgroups own half of the output's columns each, and take turns at the scores. One
// computes a tile's softmax while the other multiplies the next tile's keys:
//
//   first    Q K 0 | softmax 0, P V 0 | Q K 2,     P V 1 | softmax 2, P V 2 | ...
//   second         | Q K 1,     P V 0 | softmax 1, P V 1 | Q K 3,     P V 2 | ...
#pragma once

#include "mla/sm90/quantized/producer.h"
#include "mla/sm90/quantized/softmax.h"
#include "mla/sm90/quantized/values.h"

namespace aiter_like {

template <class Policy>
struct Sm90MlaQuantized {
  using Shared = QuantizedShared<Policy>;
  static constexpr bool kHasGroups = Shared::kHasGroups;
  using Scores =
      std::conditional_t<kHasGroups, GroupScaleScores<Policy>, SingleScaleScores<Policy>>;

  static constexpr int kThreads = 3 * kWarpgroup, kRows = Shared::kRows, kStages = Shared::kStages;
  static constexpr bool kStartsEarly = true;
  // 2 leaves the merge registers to wait in.
  static constexpr int kMinBlocks = kRows == 16 && !kHasGroups ? 2 : 1;
  static constexpr int kRegisters = kMinBlocks == 2 ? 80 : 168;  // at launch
  static constexpr int kConsumerRegisters = kMinBlocks == 2 ? 104
                                            : kRows == 16   ? 168
                                            : kHasGroups    ? 232
                                                            : 240;
  static constexpr int kProducerRegisters = 3 * kRegisters - 2 * kConsumerRegisters;

  struct Params : MLAParams {
    QuantizedCacheMaps maps;
  };

  static void launch(const MLAParams& p, const Stream& stream) {
    launch_kernel<Sm90MlaQuantized>({p.schedule.shape.blocks()},
                                    Params{p, QuantizedCacheMaps::of(p, stream)}, stream);
  }

  static AL_DEVICE void consume(const MLAParams& p, Shared& shared, int warpgroup) {
    const Scores scorer(p);
    PipelineState<kStages> next;  // the stage after that of tile `index`
    MlaTiles<Policy>::for_each(p, [&](const CtaTile& tile, int item) {
      scorer.load_queries(p, tile, shared);
      ptx::fence_async_proxy();
      sync_consumers();
      QuantizedSoftmax<Policy> softmax(p, tile);
      QuantizedValues<Policy> output;
      TileScores<Shared::kLaneRows> scores;
      const int tiles = key_tiles(tile);
      AL_NO_UNROLL
      for (int index = -1;; ++index, next.advance()) {
        const int stage = next.previous_stage();
        auto& metadata = shared.metadata[stage];
        const bool is_mine = (index & 1) == warpgroup, is_last = index + 1 == tiles;
        if (!is_mine && !is_last) {
          shared.metadata[next.stage].full.wait(next.parity);
          scores = scorer.of_stage(shared, next.stage);
        }
        if (index < 0) continue;
        const Span span;
        if (is_mine) {
          softmax.step(p, index, scores, scorer.factor(), shared, stage);
          arrive(metadata.has_probs);
        }
        metadata.has_probs.wait(next.parity ^ (next.stage == 0));
        if (ballot(metadata.must_rescale)) [[unlikely]] {
          const auto factors = metadata.rescale.of_my_rows();
          output.rescale(factors);
          if (!is_mine) softmax.rescale(factors);
        }
        output.add(shared, stage);
        arrive(metadata.empty);
        span.end(p.profiler, Profiler::kCompute, threadIdx.x == 0);
        if (is_last) break;
      }
      const CtaTile done = MlaTiles<Policy>::read(p, item);
      softmax.finish(shared);
      sync_consumers();
      output.finish(p, done, shared, scorer.value_scale());
      MlaTiles<Policy>::template fold<kConsumerThreads>(p, item, [] { sync_consumers(); });
    });
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    prefetch_first_reads<typename Policy::Keys>(p);
    if (threadIdx.x < kStages) {
      auto& metadata = shared.metadata[threadIdx.x];
      metadata.full.init(4 + (kHasGroups ? kWarpgroup : 0));
      metadata.has_probs.init(kWarpgroup);
      metadata.empty.init(kConsumerThreads);
    }
    if (wave_id() == 1 && ptx::elect_one())
      ptx::prefetch_tensor_map(p.maps.latent), ptx::prefetch_tensor_map(p.maps.rope);
    sync_block();
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role == 2) {
      set_registers<kRegisters, kProducerRegisters>();
      wait_for_prior_grid();
      produce_quantized(p, p.maps, shared);
    } else {
      set_registers<kRegisters, kConsumerRegisters>();
      wait_for_prior_grid();
      consume(p, shared, role);
    }
  }
};

}  // namespace aiter_like
