// MLA on an fp8 or fp4 cache that TMA copies as it is. No widened or transposed copy is stored.
//
// The operands of both products are swapped, so keys and values are left operands, which wgmma can
// take from registers. Values are widened to fp16 there, so P is fp16 and its sums are fp32. With
// single scales the scores are fp8 products, and with group scales the keys are widened too.
//
//   producer  --full-->  QK warpgroup  --has_probs-->  two PV warpgroups  --empty-->  producer
//
// Unless memory is the limit, a tile's P is handed on only once the next tile's Q K is nearly done.
// P V then runs beside that tile's softmax, and takes nothing from its product.
#pragma once

#include "mla/sm90/quantized/producer.h"
#include "mla/sm90/quantized/softmax.h"
#include "mla/sm90/quantized/values.h"

namespace aiter_like {

template <class Policy>
struct Sm90MlaQuantized {
  using Shared = QuantizedShared<Policy>;
  static constexpr bool kHasGroups = Shared::kHasGroups;
  using Scores = std::conditional_t<
      Shared::kWidensKeys, WidenedScores<Policy>,
      std::conditional_t<kHasGroups, Fp8GroupScores<Policy>, SingleScaleScores<Policy>>>;

  static constexpr int kThreads = 4 * kWarpgroup, kRows = Shared::kRows, kStages = Shared::kStages;
  static constexpr bool kStartsEarly = true, kDelaysProbs = kRows == 64 || kHasGroups;
  // 2 leaves the merge registers to wait in.
  static constexpr int kMinBlocks = kRows == 16 && !kHasGroups ? 2 : 1;
  static constexpr int kRegisters = 128 / kMinBlocks;  // at launch
  static constexpr int kPvRegisters = kRows == 64 ? 184 : kMinBlocks == 2 ? 88 : 128;
  static constexpr int kProducerRegisters = !kHasGroups                      ? 24
                                            : kRows == 64 && !Shared::kIsFp4 ? 32
                                                                             : 40;
  static constexpr int kQkRegisters = 4 * kRegisters - 2 * kPvRegisters - kProducerRegisters;

  struct Params : MLAParams {
    QuantizedCacheMaps maps;
  };

  static void launch(const MLAParams& p, const Stream& stream) {
    launch_kernel<Sm90MlaQuantized>({p.schedule.shape.blocks()},
                                    Params{p, QuantizedCacheMaps::of(p, stream)}, stream);
  }

  static AL_DEVICE void run_qk(const MLAParams& p, Shared& shared) {
    const Scores scorer(p);
    PipelineState<kStages> state;
    MlaTiles<Policy>::for_each(p, [&](const CtaTile& tile, int) {
      if constexpr (Shared::kWidensKeys) {
        scorer.load_queries(p, tile, shared);
      } else {
        copy_fp8_queries<typename Policy::Element>(p, tile, shared);
      }
      ptx::fence_async_proxy();
      sync_qk_warpgroup();
      QuantizedSoftmax<Policy> softmax(p, tile);
      int left = key_tiles(tile);
      bool is_full = false;  // a barrier is slow beside wgmma, so it is tested a tile ahead
      AL_NO_UNROLL
      for (bool is_first = true; left-- > 0; is_first = false) {
        const int stage = state.stage;
        auto& metadata = shared.metadata[stage];
        Barrier& previous = shared.metadata[state.previous_stage()].has_probs;
        bool owes_probs = !is_first && kDelaysProbs;
        if (!ballot(is_full)) {
          if (owes_probs && !ballot(metadata.full.test(state.parity)))
            arrive(previous), owes_probs = false;
          metadata.full.wait(state.parity);
        }
        state.advance();
        const Span span;
        uint64_t valid;
        auto scores = scorer.of_stage(shared, stage, [&] {
          arrive(previous, owes_probs);
          valid = metadata.valid;
          is_full = shared.metadata[state.stage].full.test(state.parity);
        });
        softmax.step(p, is_first, scores, scorer.factor(), valid, shared, stage);
        arrive(metadata.has_probs, !kDelaysProbs && left > 0);
        span.end(p.profiler, Profiler::kCompute, threadIdx.x == kPvThreads);
      }
      auto& last = shared.metadata[state.previous_stage()];
      softmax.finish(shared, last);
      arrive(last.has_probs);
    });
  }

  static AL_DEVICE void run_pv(const MLAParams& p, Shared& shared) {
    PipelineState<kStages> state;
    MlaTiles<Policy>::for_each(p, [&](const CtaTile& tile, int item) {
      QuantizedValues<Policy> output;
      AL_NO_UNROLL
      for (int left = key_tiles(tile); left-- > 0; state.advance()) {
        auto& metadata = shared.metadata[state.stage];
        metadata.has_probs.wait(state.parity);
        output.add(shared, state.stage);
        arrive(metadata.empty, left > 0);
      }
      output.finish(p, item, shared.metadata[state.previous_stage()]);
      MlaTiles<Policy>::template fold<kPvThreads>(
          p, item, [] { ptx::sync_named<kPvBarrier, kPvThreads>(); });
    });
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    prefetch_first_reads<typename Policy::Keys>(p);
    if (threadIdx.x < kStages) {
      auto& metadata = shared.metadata[threadIdx.x];
      metadata.full.init(4 + (kHasGroups ? kWarpgroup : 0));
      metadata.has_probs.init(kWarpgroup);
      metadata.empty.init(kPvThreads);
    }
    if (wave_id() == 1 && ptx::elect_one())
      ptx::prefetch_tensor_map(p.maps.latent), ptx::prefetch_tensor_map(p.maps.rope);
    sync_block();
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role == 3) {
      set_registers<kRegisters, kProducerRegisters>();
      wait_for_prior_grid();
      produce_quantized(p, p.maps, shared);
    } else if (role == 2) {
      set_registers<kRegisters, kQkRegisters>();
      wait_for_prior_grid();
      run_qk(p, shared);
    } else {
      set_registers<kRegisters, kPvRegisters>();
      wait_for_prior_grid();
      run_pv(p, shared);
    }
  }
};

}  // namespace aiter_like
