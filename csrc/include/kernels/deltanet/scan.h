// The second of two passes: a block carries 64 rows of one head's state through a prompt's saved
// chunks, which are copied to a ring of stages ahead of it.
#pragma once

#include <algorithm>

#include "copies.h"
#include "plan.h"
#include "state.h"

namespace aiter_like {

template <class X, bool kPerChannel, class Products, int kAhead, int kResidentBlocks>
struct ScanChunks {
  static constexpr int kThreads = kStateWaves * kWaveSize, kMinBlocks = kResidentBlocks;
  static constexpr int kStages = stages_for(kAhead), kSavedBytes = saved_chunk_bytes(kPerChannel);

  using State = PromptState<X, kPerChannel, Products>;
  using KeyPieces = TilePieces<X, kMaxKeyDim, kThreads>;
  using ValuePieces = TilePieces<X, kStateRows, kThreads>;

  struct alignas(1024) Stage {
    typename State::Values values;
    Chunk<X, kPerChannel> chunk;
    int item;  // in what would be padding
  };

  struct Shared {
    Stage stages[kStages];
  };

  static constexpr int kSavedPieces = ceil_div(kSavedBytes, 16 * kThreads);
  static constexpr int kPieces =
      kSavedPieces + ValuePieces::kCount + (kPerChannel ? 0 : 2 * KeyPieces::kCount);

  struct Item {
    Prompt prompt;
    int head, first_row;
  };

  // Calls `f(number, to, from)` for this thread's copies of a chunk, which may be past the last.
  static AL_DEVICE void for_pieces(const DeltaRuleParams& p, const Item& item, int index,
                                   Stage& stage, auto f) {
    const auto& [prompt, head, first_row] = item;
    const TokenRange tokens = chunk_tokens(prompt, index);
    const int last = (prompt.tokens - 1) / kChunkTokens;
    const int saved = (prompt.first_chunk + min(index, last)) * p.value_heads.divisor + head;
    int n = 0;
    AL_UNROLL
    for (int i = 0; i < kSavedPieces; ++i, ++n) {
      const int at = (i * kThreads + threadIdx.x) * 16;
      if (i + 1 < kSavedPieces || at < kSavedBytes)
        f(n, stage.chunk.saved() + at, p.saved + int64_t{saved} * kSavedBytes + at);
    }
    AL_UNROLL
    for (int i = 0; i < ValuePieces::kCount; ++i) {
      f(n++, ValuePieces::place(stage.values, i),
        ValuePieces::source(p.v, tokens, head, first_row, p.value_dim, i));
    }
    if constexpr (!kPerChannel) {
      AL_UNROLL
      for (int i = 0; i < KeyPieces::kCount; ++i) {
        f(n++, KeyPieces::place(stage.chunk.q, i),
          KeyPieces::source(p.q, tokens, p.group.div(head), 0, p.key_dim, i));
        f(n++, KeyPieces::place(stage.chunk.k[0], i),
          KeyPieces::source(p.k, tokens, p.group.div(head), 0, p.key_dim, i));
      }
    }
  }

  static AL_DEVICE void scan(const DeltaRuleParams& p, const Item& item, Shared& shared) {
    Copies<kPieces, false> copies;
    const auto start = [&](int index) {
      for_pieces(
          p, item, index, shared.stages[index % kStages],
          [&](int n, void* to, const char* from) { copies.start(n, to, CopySource::of(from), 0); });
    };
    AL_NO_UNROLL
    for (int index = 0; index < kAhead; ++index) {
      if (index) await_copies<kAhead>();
      start(index);
    }
    State state(p, item.prompt, item.head, item.first_row);
    for (int index = 0; index * kChunkTokens < item.prompt.tokens; ++index) {
      Stage& stage = shared.stages[index % kStages];
      if constexpr (kStages == 1) {
        sync_block();
        for_pieces(p, item, index, stage,
                   [&](int n, void* to, const char*) { copies.land(n, to); });
      } else {
        await_copies<kAhead - 1>();
      }
      Products::publish_writes();
      sync_block();
      state.advance(stage.chunk, stage.values, [&] { start(index + kAhead); });
    }
    if constexpr (kStages > 1) await_copies<0 * kAhead>();
  }

  static AL_DEVICE void run(const DeltaRuleParams& p, Shared& shared) {
    const ChunkPlan::Counts counts = *p.plan.counts;
    if (counts.is_fused) return;
    const int tiles = ceil_div(p.value_dim, kStateRows);
    const int items = counts.prompts * p.value_heads.divisor * tiles;
    for (int item = blockIdx.x; item < items; item = take_item(p.plan, shared.stages[0].item)) {
      const auto [prompt, head] = p.value_heads.divmod(item / tiles);
      scan(p, {p.plan.prompts[prompt], head, item % tiles * kStateRows}, shared);
    }
  }

  static void launch(const DeltaRuleParams& p, const Stream& stream) {
    const int64_t items =
        int64_t{p.plan.max_prompts} * p.value_heads.divisor * ceil_div(p.value_dim, kStateRows);
    launch_kernel<ScanChunks>({std::min<int64_t>(items, kMinBlocks * stream.compute_units)}, p,
                              stream);
  }
};

}  // namespace aiter_like
