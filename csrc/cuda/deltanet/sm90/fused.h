// Both passes in one kernel, so that chunks never leave shared memory. A block has one head of one
// prompt. Each of its two warpgroups holds half of the state, and prepares every other chunk. They
// are out of step, so that one's arithmetic runs beside the other's wgmmas:
//
//   warpgroup 0   prepare 0 | prepare 2, scan 0 and 1 | prepare 4, scan 2 and 3 |
//   warpgroup 1   prepare 1 | scan 0 and 1, prepare 3 | scan 2 and 3, prepare 5 |
//
// The inputs of each step are fetched during the one before.
#pragma once

#include "copies.h"
#include "kernels/deltanet/plan.h"
#include "kernels/deltanet/prepare.h"
#include "kernels/deltanet/state.h"
#include "products.h"

namespace aiter_like {

template <class X, bool kPerChannel>
struct FusedChunks {
  static constexpr int kGroups = 2, kThreads = kGroups * kWarpgroup;

  using Prepare = PrepareChunk<X, kPerChannel>;
  using State = PromptState<X, kPerChannel, WarpgroupProducts<X>>;
  using ValuePieces = TilePieces<X, kStateRows, kWarpgroup>;

  struct alignas(1024) Stage {
    Chunk<X, kPerChannel> chunk;
  };

  struct Shared {
    Stage stages[2 * kGroups];
    typename State::Values values[kGroups][kGroups];  // [warpgroup][chunk of a round]
    typename Prepare::Scratch scratch[kGroups];
    int item;
  };

  static AL_DEVICE void run_prompt(const DeltaRuleParams& p, const Prompt& prompt, int head,
                                   Shared& shared) {
    const int group = uniform(threadIdx.x / kWarpgroup), first_row = group * kStateRows;
    const int chunks = ceil_div(prompt.tokens, kChunkTokens);
    const auto sync_group = [=] { ptx::sync_named(1 + group, kWarpgroup); };
    auto inputs = Prepare::fetch(p, chunk_tokens(prompt, group), head);
    State state(p, prompt, head, first_row);
    for (int prepared = group;; prepared += kGroups) {
      const int scanned = prepared - kGroups + group;
      if (scanned >= chunks) break;
      if (scanned >= 0) {
        sync_group();
        AL_UNROLL
        for (int i = 0; i < kGroups * ValuePieces::kCount; ++i) {
          const int c = i / ValuePieces::kCount, piece = i % ValuePieces::kCount;
          const char* const from = ValuePieces::source(p.v, chunk_tokens(prompt, scanned + c), head,
                                                       first_row, p.value_dim, piece);
          ptx::copy_16_async(
              ptx::shared_address(ValuePieces::place(shared.values[group][c], piece)), from, from);
        }
      }
      if (prepared < chunks) {
        Prepare::run(p, inputs, shared.stages[prepared % (2 * kGroups)].chunk,
                     shared.scratch[group], sync_group);
      }
      await_copies<0>();
      ptx::fence_async_proxy();
      inputs = Prepare::fetch(p, chunk_tokens(prompt, prepared + kGroups), head);
      if (group == 0) sync_group();
      if (group == 1) sync_round();
      AL_NO_UNROLL
      for (int c = max(scanned, 0); c < min(scanned + kGroups, chunks); ++c)
        state.advance(shared.stages[c % (2 * kGroups)].chunk, shared.values[group][c % kGroups],
                      [] {});
      if (group == 0 && prepared < chunks) sync_round();
    }
  }

  static AL_DEVICE void sync_round() { ptx::sync_named<1 + kGroups, kThreads>(); }

  static AL_DEVICE void run(const DeltaRuleParams& p, Shared& shared) {
    const ChunkPlan::Counts counts = *p.plan.counts;
    if (!counts.is_fused) return;
    const int items = counts.prompts * p.value_heads.divisor;
    for (int item = blockIdx.x; item < items; item = take_item(p.plan, shared.item)) {
      const auto [prompt, head] = p.value_heads.divmod(item);
      run_prompt(p, Prompt{p.plan.prompts[prompt]}, head, shared);
    }
  }

  // The largest share of all chunks that one prompt may have, before this kernel leaves so many
  // multiprocessors idle that two passes are quicker.
  static float share(const DeltaRuleParams& p, const Stream& stream) {
    if (p.value_dim > kGroups * kStateRows) return 0;
    return 2.5f * p.value_heads.divisor / stream.compute_units;
  }

  static void launch(const DeltaRuleParams& p, const Stream& stream) {
    const int64_t items = int64_t{p.plan.max_prompts} * p.value_heads.divisor;
    launch_kernel<FusedChunks>({std::min<int64_t>(items, stream.compute_units)}, p, stream);
  }
};

}  // namespace aiter_like
