// The second of two passes: a block carries 64 rows of one head's state through a prompt's saved
// chunks. Four waves hold the state, and four more copy the chunks to a ring of stages ahead of
// them.
//
// If prompts are cut, the first launch scans their first segments, and finds the maps of those in
// the middle. After `JoinSegments`, a second launch scans all the later segments.
#pragma once

#include <algorithm>

#include "join.h"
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

  struct Params : DeltaRuleParams {
    bool is_second;
  };

  struct Item {
    Prompt prompt;
    int head, first_row;
    int segment;  // which of the later ones, or negative
  };

  static AL_DEVICE void for_pieces(const DeltaRuleParams& p, const Item& item, int index,
                                   Stage& stage, auto f) {
    const auto& [prompt, head, first_row, segment] = item;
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
    const int begin = item.prompt.begin, chunks = item.prompt.end - begin;
    Copies<kPieces, false> copies;
    AL_NO_UNROLL
    for (int index = -kAhead; index < chunks; ++index) {
      await_all_copies<kAhead - 1>();
      if (index >= 0) {
        if constexpr (kStages == 1) {
          sync_block();
          for_pieces(p, item, begin + index, shared.stages[0], landing(copies));
        }
        Products::publish_writes();
        sync_block();
      }
      const uint32_t next = index + kAhead;
      if (int(next) < chunks)
        for_pieces(p, item, begin + next, shared.stages[next % kStages], starting(copies));
    }
  }

  static AL_DEVICE void consume(const Params& p, const Item& item, Shared& shared) {
    const Prompt& prompt = item.prompt;
    State state(p, prompt, item.head, item.first_row, prompt.begin * kChunkTokens);
    if (item.segment >= 0) p.is_second ? state.read_start(item.segment) : state.start_map();
    typename State::Output output{};  // is written during the next chunk, which hides its latency
    int last = -1;
    for (int index = prompt.begin, stage = 0; index < prompt.end; last = index++) {
      if constexpr (kStages == 1) sync_block();
      sync_block();
      state.step(
          shared.stages[stage].chunk, shared.stages[stage].values,
          [&] { state.write(output, last * kChunkTokens); },
          [&] { output = State::read_output(shared.stages[stage].values); });
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    state.write(output, last * kChunkTokens);
    if (!p.is_second && prompt.next >= 0) state.write_start(prompt.next);
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const ChunkPlan::Counts counts = *p.plan.counts;
    if (counts.is_fused) return;
    // The later segments come first. There is a block for each item of the second launch.
    const int tiles = p.value_tiles(), later_tiles = p.is_second ? tiles : tiles + kKeyTiles;
    const int later_items = counts.later_segments * p.value_heads.divisor * later_tiles;
    const int items =
        later_items + (p.is_second ? 0 : counts.prompts * p.value_heads.divisor * tiles);
    const auto for_items = [&](auto role) {
      for (int item = blockIdx.x; item < items;
           item = take_item(p.plan, shared.stages[0].item, sync_block)) {
        const bool is_later = item < later_items;
        const int at = is_later ? item : item - later_items, each = is_later ? later_tiles : tiles;
        const auto [nth, head] = p.value_heads.divmod(at / each);
        const Prompt prompt = p.plan.prompts[is_later ? counts.prompts + nth : nth];
        if (is_later && !p.is_second && prompt.next < 0) continue;  // nothing needs its map
        role(Item{prompt, head, at % each * kStateRows, is_later ? nth : -1});
      }
    };
    // A loop for each role, so that neither keeps the other's addresses in registers.
    if (uniform(wave_id()) < kGroupWaves)
      for_items([&](const Item& item) { consume(p, item, shared); });
    else
      for_items([&](const Item& item) { produce(p, item, shared); });
  }

  static void launch(const DeltaRuleParams& p, const Stream& stream) {
    const int64_t items = int64_t{p.plan.max_prompts} * p.value_heads.divisor * p.value_tiles();
    const int64_t resident = kMinBlocks * stream.compute_units;
    const Grid grid{p.plan.max_later_segments ? resident : std::min(items, resident)};
    launch_kernel<ScanChunks>(grid, Params{p, false}, stream);
    if (!p.plan.max_later_segments) return;
    JoinSegments::launch(p, stream);
    launch_kernel<ScanChunks>(grid, Params{p, true}, stream);
  }
};

}  // namespace aiter_like
