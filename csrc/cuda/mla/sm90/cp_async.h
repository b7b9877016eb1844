// MLA on wgmma, for rows that lie anywhere and in any format (warpgroups.h has the roles).
//
// A fourth warpgroup is the producer (producer.h), and the QK warpgroup keeps as much of the
// queries in registers as that leaves room for. fp8 is bound by the producer's instructions, and
// 16-bit rows by memory or, with several tiles of rows per request, by the time that a stage takes
// to go round.
#pragma once

#include "mla/sm90/producer.h"
#include "mla/sm90/warpgroups.h"

namespace aiter_like {

template <class Policy>
struct Sm90MlaCpAsync {
  AL_USE_POLICY(Policy);
  using Stage = MLAStage;

  static constexpr int kThreads = 4 * kWarpgroup;
  static constexpr int kKeyStages = ProducerStages::kKeyStages,
                       kQueryStage = ProducerStages::kQueryStage;
  static constexpr bool kStartsEarly = true;
  static constexpr MLATile kTile{Stage::kRows, Stage::kRows, 1};
  static constexpr int kRegisters = 128;  // at launch
  static constexpr int kProducerRegisters = Format::kHasFp8 ? 128 : 56, kPvRegisters = 160;
  static constexpr int kQkRegisters = 4 * kRegisters - kProducerRegisters - 2 * kPvRegisters;
  static constexpr int kHeldSteps = (kQkRegisters - 64) / 4;

  struct Shared : ProducerStages {
    float normalize[Stage::kRows];
  };

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<Sm90MlaCpAsync>({p.schedule.shape.blocks()}, p, stream);
  }

  static AL_DEVICE void run_qk(const Params& p, Shared& shared) {
    PipelineState<kKeyStages> state;
    uint32_t query_parity = 0;
    MlaTiles<Policy>::for_each(p, [&](const CtaTile& tile, int item) {
      QkSoftmax<Policy> softmax(p, tile);
      shared.metadata[kQueryStage].full.wait(query_parity);
      query_parity ^= 1;
      HeldRows<kHeldSteps> held;
      held.take(shared.stages[kQueryStage]);
      for (int left = key_tiles(tile); left-- > 0; state.advance()) {
        Stage& stage = shared.stages[state.stage];
        StageMetadata& metadata = shared.metadata[state.stage];
        metadata.full.wait(state.parity);
        const Span span;
        typename QkSoftmax<Policy>::Scores scores;
        multiply_stages<X>(scores, shared.stages[kQueryStage], stage, p.row_width(), held);
        if ((Format::kHasFp8 && p.defers_scales) | ScoreMod::has_cap(p)) [[unlikely]] {
          if constexpr (Format::kHasFp8)
            apply_deferred_scales<X>(p, shared.deferred, scores, shared.stages[kQueryStage], stage);
          cap_scores<ScoreMod>(p, scores);
        }
        if (left == 0) arrive(shared.empty[kQueryStage]);

        softmax.step(p, item, scores, stage, metadata);
        if (left == 0) [[unlikely]]
          softmax.finish(p, item, shared.normalize, Format::kHasFp8 ? shared.deferred.value : 1);
        ptx::fence_async_proxy();
        arrive(metadata.has_probs);
        span.end(p.profiler, Profiler::kCompute, threadIdx.x == 2 * kWarpgroup);
      }
      ptx::sync_named<kNormalizeWasRead, 3 * kWarpgroup>();
    });
  }

  static AL_DEVICE void run_pv(const Params& p, Shared& shared, int half) {
    PipelineState<kKeyStages> state;
    MlaTiles<Policy>::for_each(p, [&](const CtaTile& tile, int item) {
      PvAccumulator<Policy, 2> output;  // ptxas refuses the widest wgmma in a block of 512 threads
      for (int left = key_tiles(tile); left-- > 0; state.advance()) {
        StageMetadata& metadata = shared.metadata[state.stage];
        metadata.has_probs.wait(state.parity);
        output.add(p, half, shared.stages[state.stage], metadata, left == 0, shared.normalize);
        arrive(shared.empty[state.stage]);
      }
      output.finish(p, half, item);
    });
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    prefetch_first_reads<Keys>(p);
    shared.prepare(p.row_width(), 2 * kWarpgroup);
    wait_for_prior_grid();
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role == 3) {
      set_registers<kRegisters, kProducerRegisters>();
      MlaProducer<Policy, 1>(p, shared).run();
    } else if (role == 2) {
      set_registers<kRegisters, kQkRegisters>();
      run_qk(p, shared);
    } else {
      set_registers<kRegisters, kPvRegisters>();
      run_pv(p, shared, role);
    }
  }
};

}  // namespace aiter_like
