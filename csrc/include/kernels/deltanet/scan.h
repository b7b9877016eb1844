// The second of two passes: a block carries 64 rows of one head's state through a prompt's saved
// chunks. Four waves hold the state, and four more copy the chunks to a ring of stages ahead of
// them.
#pragma once

#include <algorithm>

#include "plan.h"
#include "state.h"

namespace aiter_like {

template <class X, bool kPerChannel, class Products, int kAhead, int kResidentBlocks>
struct ScanChunks {
  static constexpr int kThreads = 2 * kGroupThreads, kMinBlocks = kResidentBlocks;
  static constexpr int kStages = stages_for(kAhead), kSavedBytes = saved_chunk_bytes(kPerChannel);

  using State = PromptState<X, kPerChannel, Products>;
  using ValuePieces = RowPieces<2 * kStateRows, kGroupThreads>;

  struct alignas(1024) Stage {
    typename State::Values values;
    Chunk<X, kPerChannel> chunk;
    int item;  // in what would be padding
  };

  struct Shared {
    Stage stages[kStages];
  };

  static constexpr int kSavedPieces = ceil_div(kSavedBytes, 16 * kGroupThreads);
  static constexpr int kPieces = ceil_div(sizeof(Stage), 16 * kGroupThreads);

  struct Item {
    Prompt prompt;
    int head, first_row;
  };

  static AL_DEVICE void for_pieces(const DeltaRuleParams& p, const Item& item, int index,
                                   Stage& stage, auto f) {
    const auto& [prompt, head, first_row] = item;
    const TokenRange tokens = chunk_tokens(prompt, index);
    const int saved = (prompt.first_chunk + index) * p.value_heads.divisor + head;
    const int mine = threadIdx.x % kGroupThreads * 16;
    const char* const from = p.saved + int64_t{saved} * kSavedBytes + mine;
    char* const to = reinterpret_cast<char*>(&stage.chunk.prepared()) + mine;
    AL_UNROLL
    for (int i = 0; i < kSavedPieces; ++i) {
      const int at = i * kGroupThreads * 16;
      if (i + 1 < kSavedPieces || at + mine < kSavedBytes) f(i, to + at, from + at, true);
    }
    ValuePieces::for_tile(p.v, tokens, head, first_row, p.value_dim, kSavedPieces, stage.values, f);
    if constexpr (!kPerChannel) {
      for_pieces_of_keys<X, kGroupThreads>(p, tokens, head, kSavedPieces + ValuePieces::kCount,
                                           stage.chunk.inputs, f);
    }
  }

  static AL_DEVICE void produce(const DeltaRuleParams& p, const Item& item, Shared& shared) {
    const int chunks = ceil_div(item.prompt.tokens, kChunkTokens);
    Copies<kPieces, false> copies;
    AL_NO_UNROLL
    for (int index = -kAhead; index < chunks; ++index) {
      await_all_copies<kAhead - 1>();
      if (index >= 0) {
        if constexpr (kStages == 1) {
          sync_block();
          for_pieces(p, item, index, shared.stages[0], landing(copies));
        }
        Products::publish_writes();
        sync_block();
      }
      const uint32_t next = index + kAhead;
      if (int(next) < chunks)
        for_pieces(p, item, next, shared.stages[next % kStages], starting(copies));
    }
  }

  static AL_DEVICE void consume(const DeltaRuleParams& p, const Item& item, Shared& shared) {
    State state(p, item.prompt, item.head, item.first_row);
    typename State::Output output{};  // is written during the next chunk, which hides its latency
    int done = 0;
    for (int stage = 0; done < item.prompt.tokens; done += kChunkTokens) {
      if constexpr (kStages == 1) sync_block();
      sync_block();
      state.step(
          shared.stages[stage].chunk, shared.stages[stage].values,
          [&] { state.write(output, done - kChunkTokens); },
          [&](const auto& next) { output = next; });
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    state.write(output, done - kChunkTokens);
  }

  static AL_DEVICE void run(const DeltaRuleParams& p, Shared& shared) {
    const ChunkPlan::Counts counts = *p.plan.counts;
    if (counts.is_fused) return;
    const int tiles = ceil_div(p.value_dim, kStateRows);
    const int items = counts.prompts * p.value_heads.divisor * tiles;
    const auto for_items = [&](auto role) {
      for (int item = blockIdx.x; item < items;
           item = take_item(p.plan, shared.stages[0].item, sync_block)) {
        const auto [prompt, head] = p.value_heads.divmod(item / tiles);
        role(Item{p.plan.prompts[prompt], head, item % tiles * kStateRows});
      }
    };
    // A loop for each role, so that neither keeps the other's addresses in registers.
    if (uniform(wave_id()) < kGroupWaves)
      for_items([&](const Item& item) { consume(p, item, shared); });
    else
      for_items([&](const Item& item) { produce(p, item, shared); });
  }

  static void launch(const DeltaRuleParams& p, const Stream& stream) {
    const int64_t items =
        int64_t{p.plan.max_prompts} * p.value_heads.divisor * ceil_div(p.value_dim, kStateRows);
    launch_kernel<ScanChunks>({std::min<int64_t>(items, kMinBlocks * stream.compute_units)}, p,
                              stream);
  }
};

}  // namespace aiter_like
