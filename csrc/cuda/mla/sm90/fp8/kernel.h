// MLA on an e4m3 cache that TMA copies as it is. No widened or transposed copy is ever stored.
//
//   producer  --full-->  QK warpgroup  --has_probs-->  two PV warpgroups  --empty-->  producer
//
// The operands of both products are swapped, so keys and values are left operands, which wgmma can
// take from registers. Values are widened to fp16 there, so P is fp16 and its sums are fp32. With
// single scales the scores are fp8 products, and with group scales the keys are widened too.
//
// Up to 32 rows this is bound by memory. With 64 it is bound by the QK warpgroup, whose softmax is
// slow while P V runs. A tile's P is then handed on only once the next tile's Q K is under way, so
// that P V takes nothing from that product.
#pragma once

#include "mla/sm90/fp8/producer.h"
#include "mla/sm90/fp8/softmax.h"
#include "mla/sm90/fp8/values.h"

namespace aiter_like {

// A call's features, with a TMA format in place of its own if this kernel suits it.
template <class Params>
Features with_tma_format(const Params& p) {
  const RowField &latent = p.sources[p.kCache].latent, &rope = p.sources[p.kCache].rope;
  const bool suits = !(p.features & (kSlotList | kE4M3FnuzRows)) && is_fp8(latent.data.dtype) &&
                     p.row_width() == kMLAMaxLatent + kMLAMaxRope && p.page_table.pages.size > 0 &&
                     p.page_table.page_size.divisor % Fp8Stage::kWarpKeys == 0;
  const Features tile = tile_feature(p.schedule.shape.tile_rows);
  if (suits && (p.features & kFp8Queries)) return tile | kTmaSingleScales;
  const bool has_groups = latent.scales.dtype != DType::kF32 && !is_fp8(rope.data.dtype) &&
                          latent.group_size.divisor % GroupScales::kColumns == 0;
  return suits && has_groups ? tile | kTmaGroupScales : p.features;
}

template <class Policy>
struct Sm90MlaFp8 {
  using Shared = Fp8Shared<Policy>;
  static constexpr bool kHasGroups = Shared::kHasGroups;
  using Scores =
      std::conditional_t<kHasGroups, GroupScaleScores<Policy>, SingleScaleScores<Policy>>;

  static constexpr int kThreads = 4 * kWarpgroup, kRows = Shared::kRows, kStages = Shared::kStages;
  static constexpr bool kStartsEarly = true, kDelaysProbs = kRows == 64;
  // The schedule does not depend on the format, so this is the tile of the 16-bit kernels.
  static constexpr MLATile kTile{kRows, kRows < 64 ? 32 : 64, 1, kRows < 64};
  // 2 leaves the merge registers to wait in.
  static constexpr int kMinBlocks = kRows == 16 && !kHasGroups ? 2 : 1;
  static constexpr int kRegisters = 128 / kMinBlocks;  // at launch
  static constexpr int kPvRegisters = kRows == 64       ? (kHasGroups ? 176 : 184)
                                      : kMinBlocks == 2 ? 88
                                                        : 128;
  static constexpr int kProducerRegisters = kHasGroups ? 32 : 24;
  static constexpr int kQkRegisters = 4 * kRegisters - 2 * kPvRegisters - kProducerRegisters;

  struct Params : MLAParams {
    Fp8CacheMaps maps;
  };

  static void launch(const MLAParams& p, const Stream& stream) {
    launch_kernel<Sm90MlaFp8>({p.schedule.shape.blocks()}, Params{p, Fp8CacheMaps::of(p, stream)},
                              stream);
  }

  static AL_DEVICE void run_qk(const MLAParams& p, Shared& shared) {
    const Scores scorer(p);
    PipelineState<kStages> state;
    for_each_tile(p, [&](const CtaTile& tile, int) {
      scorer.load_queries(p, tile, shared);
      ptx::fence_async_proxy();
      sync_qk_warpgroup();
      Fp8Softmax<Policy> softmax(p, tile);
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
        softmax.step(p, is_first, scores, valid, shared, stage);
        arrive(metadata.has_probs, !kDelaysProbs && left > 0);
        span.end(p.profiler, Profiler::kCompute, threadIdx.x == 0);
      }
      auto& last = shared.metadata[state.previous_stage()];
      softmax.finish(shared, last);
      arrive(last.has_probs);
    });
  }

  static AL_DEVICE void run_pv(const MLAParams& p, Shared& shared) {
    const float value_scale = kHasGroups ? 1 : single_scale(p.sources[p.kCache].latent);
    PipelineState<kStages> state;
    for_each_tile(p, [&](const CtaTile& tile, int item) {
      Fp8Values<Policy> output;
      AL_NO_UNROLL
      for (int left = key_tiles(tile); left-- > 0; state.advance()) {
        auto& metadata = shared.metadata[state.stage];
        metadata.has_probs.wait(state.parity);
        output.add(shared, state.stage);
        arrive(metadata.empty, left > 0);
      }
      output.finish(p, item, shared.metadata[state.previous_stage()], value_scale);
    });
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    prefetch_first_reads<typename Policy::Keys>(p);
    if (threadIdx.x < kStages) {
      auto& metadata = shared.metadata[threadIdx.x];
      metadata.full.init(4 + (kHasGroups ? kWarpgroup : 0));
      metadata.has_probs.init(kWarpgroup);
      metadata.empty.init(2 * kWarpgroup);
    }
    if (wave_id() == 1 && ptx::elect_one())
      ptx::prefetch_tensor_map(p.maps.latent), ptx::prefetch_tensor_map(p.maps.rope);
    sync_block();
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role == 3) {
      set_registers<kRegisters, kProducerRegisters>();
      wait_for_prior_grid();
      produce_fp8(p, p.maps, shared);
    } else if (role == 0) {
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
