// Both passes in one kernel, for a gate for each channel, whose preparation takes most of a
// thread's registers. A block has one head of one prompt. Each of its two warpgroups holds half of
// the state, and prepares every other chunk. They are out of step, so that one's arithmetic runs
// beside the other's wgmmas:
//
//   warpgroup 0   prepare 0 | prepare 2, scan 0 and 1 | prepare 4, scan 2 and 3 |
//   warpgroup 1   prepare 1 | scan 0 and 1, prepare 3 | scan 2 and 3, prepare 5 |
//
// The inputs of each step are fetched during the one before.
#pragma once

#include "kernels/deltanet/plan.h"
#include "kernels/deltanet/prepare.h"
#include "kernels/deltanet/state.h"
#include "products.h"

namespace aiter_like {

template <class X>
struct ChunksInTurns {
  static constexpr int kGroups = 2, kThreads = kGroups * kWarpgroup, kCopyThreads = 64;

  using Prepare = PrepareChunk<X, true, WarpgroupProducts<X>>;
  using State = PromptState<X, true, WarpgroupProducts<X>>;

  struct alignas(1024) Stage {
    Chunk<X, true> chunk;
  };

  static constexpr int kStages = 2 * kGroups;

  struct Shared {
    Stage stages[kStages];
    typename State::Values values[kGroups][kGroups];  // [warpgroup][chunk of a round]
    typename Prepare::Scratch scratch[kGroups];
    Barrier between_items;
    int item;
  };

  static AL_DEVICE void run_prompt(const DeltaRuleParams& p, const Prompt& prompt, int head,
                                   Shared& shared) {
    const int group = uniform(threadIdx.x / kWarpgroup), first_row = group * kStateRows;
    const int chunks = ceil_div(prompt.tokens, kChunkTokens);
    auto& scratch = shared.scratch[group];
    const auto sync_group = [=] { ptx::sync_named(1 + group, kWarpgroup); };
    const auto chunk = [&](uint32_t index) -> auto& {
      return shared.stages[index % kStages].chunk;
    };
    Copies<0, false> copies;
    // Two warps copy, while the other two solve. The values are needed first.
    const auto start_copies = [&](int scanned, int next) {
      AL_UNROLL
      for (int c = 0; c < kGroups; ++c) {
        RowPieces<2 * kStateRows, kCopyThreads>::for_tile(
            p.v, chunk_tokens(prompt, max(scanned + c, 0)), head, first_row, p.value_dim, 0,
            shared.values[group][c], starting(copies));
      }
      ptx::commit_copies();
      if (next < chunks) {
        Prepare::template for_pieces<kCopyThreads>(p, chunk_tokens(prompt, next), head,
                                                   scratch.inputs, scratch, starting(copies));
      }
      await_copies<1>();
    };

    Prepare::for_pieces(p, chunk_tokens(prompt, group), head, scratch.inputs, scratch,
                        starting(copies));
    auto scalars = Prepare::fetch(p, chunk_tokens(prompt, group), head);
    State state(p, prompt, head, first_row);
    for (int prepared = group;; prepared += kGroups) {
      const int scanned = prepared - kGroups + group;
      if (scanned >= chunks) break;
      await_copies<0>();
      sync_group();
      if (prepared < chunks) {
        Prepare::run(p, scalars, scratch.inputs, scratch, chunk(prepared).prepared(), sync_group,
                     [] {});
      }
      if (!Prepare::solves()) start_copies(scanned, prepared + kGroups);
      ptx::fence_async_proxy();
      scalars = Prepare::fetch(p, chunk_tokens(prompt, prepared + kGroups), head);
      group == 0 ? sync_group() : sync_round();
      AL_NO_UNROLL
      for (int c = max(scanned, 0); c < min(scanned + kGroups, chunks); ++c)
        state.advance(chunk(c), shared.values[group][c % kGroups]);
      if (group == 0 && prepared < chunks) sync_round();
    }
    await_copies<0>();
  }

  static AL_DEVICE void sync_round() { ptx::sync_named<1 + kGroups, kThreads>(); }

  // A named barrier would do, but racecheck 2025.3 misses some of those that follow a barrier of
  // one warpgroup, and reports a race on the item. An mbarrier is as fast.
  static AL_DEVICE int next_item(const DeltaRuleParams& p, Shared& shared) {
    uint32_t parity = 0;  // each item takes two phases
    return take_item(p.plan, shared.item, [&] {
      arrive(shared.between_items);
      shared.between_items.wait(parity++);
    });
  }

  static AL_DEVICE void run(const DeltaRuleParams& p, Shared& shared) {
    const ChunkPlan::Counts counts = *p.plan.counts;
    if (!counts.is_fused) return;
    const int items = counts.prompts * p.value_heads.divisor;
    if (threadIdx.x == 0) shared.between_items.init(kThreads);
    sync_block();
    for (int item = blockIdx.x; item < items; item = next_item(p, shared)) {
      const auto [prompt, head] = p.value_heads.divmod(item);
      run_prompt(p, p.plan.prompts[prompt], head, shared);
    }
  }

  // How much longer two passes take, with the GPU full. Measured on an H200.
  static float slack(const DeltaRuleParams& p) {
    return p.value_dim > kGroups * kStateRows ? 0 : 1.25f;
  }

  static void launch(const DeltaRuleParams& p, int64_t blocks, const Stream& stream) {
    launch_kernel<ChunksInTurns>({blocks}, p, stream);
  }
};

}  // namespace aiter_like
