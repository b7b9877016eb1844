// What a consumer of Hopper's prefill does to a tile's scores before their softmax: the soft cap,
// ALiBi, the bias, and then the mask.
//
// Four lanes share two rows. The i-th of them works out which keys of block i those rows see.
#pragma once

#include <ptx/core.h>
#include <ptx/words.h>

#include "attention/sm90/bias.h"

namespace aiter_like {

// A lane's block of a tile.
struct BlockMask {
  int first_key;
  Array<uint32_t, 2> visible, listed;  // a bit for each key; `listed` may still be on its way
};

template <class Policy, class Shared>
struct Sm90PrefillScores {
  AL_USE_POLICY(Policy);
  using Layout = AccumulatorLayout;
  using Scores = ptx::Accumulator<Shared::kKeys>;
  static constexpr int kBlocks = Shared::kBlocks, kPerBlock = kBlockRows / 4;

  const Sm90PrefillParams& p;
  Shared& shared;
  const ScaledItem& item;
  const typename Shared::RowOptions* options;  // of the item's rows
  const KeyTile& keys;
  uint32_t flags;
  int first_row;  // this lane's other is 8 rows on

  // All that does not need the scores.
  AL_DEVICE BlockMask prepare() const {
    const int block = lane_id() % kBlocks;
    const bool is_reader = lane_id() < KeyTile::kReaders;
    const KeyTile::Block read = is_reader ? keys.blocks[block] : KeyTile::Block{};
    const int at =
        Shared::kHasOptions ? shuffle(is_reader ? keys.at : 0, 0) + block * kBlockRows : 0;
    const auto [first_key, valid] = shuffle(read, block);
    BlockMask mask{first_key, {~0u, ~0u}, {~0u, ~0u}};
    if (!Shared::kHasOptions || flags & KeyTile::kIsCut) {
      AL_UNROLL
      for (int r = 0; r < 2; ++r) {
        const auto range =
            Shared::kHasOptions ? options[row(r)].range : Mask::range(p, tile(), row(r));
        mask.visible[r] =
            valid & range.bits_from(first_key) & Mask::tree_bits(p, tile(), row(r), first_key);
      }
    }
    if constexpr (Shared::kHasOptions) {
      AL_UNROLL
      for (int r = 0; r < 2; ++r) {
        if (flags & KeyTile::kIsPartial && valid)
          mask.listed[r] = Mask::word(p, p.lists.words + options[row(r)].words, at, first_key);
      }
      if (!(flags & KeyTile::kFollows)) with_bias(mask, [](const auto& bias) { bias.start(0); });
    }
    return mask;
  }

  // A cap leaves tanh alone. `score_scale` is that of Q K, and `factors` undo that of what this
  // leaves.
  AL_DEVICE void apply(const BlockMask& mask, auto score_scale, const Floats<2>& factors,
                       Scores& scores) const {
    if (p.inverse_cap > 0) {
      AL_UNROLL
      for (int r = 0; r < 2; ++r) {
        const float inward = score_scale(r) * p.inverse_cap;
        AL_UNROLL
        for (int i = 0; i < kBlocks * kPerBlock; ++i)
          scores[r][i] = ptx::tanh(scores[r][i] * inward);
      }
    }
    if constexpr (Shared::kHasOptions) {
      if (ScoreMod::has_alibi(p)) add_alibi(mask, factors, scores);
      with_bias(mask, [&](const auto& bias) { bias.add(factors, scores); });
    }
  }

  // Each byte of a block's word has two bits for each of the four lanes. Transposed among them, a
  // lane's word has its own bits of all blocks.
  struct TransposedBits {
    static AL_DEVICE int lane_key() { return 0; }
    static AL_DEVICE constexpr int key(int i) {
      return Layout::key(i % kPerBlock) + i / kPerBlock * 2;
    }

    template <int kLane>
    static AL_DEVICE uint32_t exchange(uint32_t word) {
      constexpr uint32_t kLow = kLane == 1 ? 0x33333333 : 0x0F0F0F0F;
      const bool is_high = lane_id() & kLane;
      const uint32_t other = shuffle_xor<kLane>(word), kept = is_high ? ~kLow : kLow;
      return (word & kept) | ((is_high ? other >> 2 * kLane : other << 2 * kLane) & ~kept);
    }

    static AL_DEVICE uint32_t of(uint32_t word) { return exchange<2>(exchange<1>(word)); }
  };

  AL_DEVICE void hide(const BlockMask& mask, Scores& scores) const {
    const Array<uint32_t, 2> visible{TransposedBits::of(mask.visible[0] & mask.listed[0]),
                                     TransposedBits::of(mask.visible[1] & mask.listed[1])};
    AL_UNROLL
    for (int r = 0; r < 2; ++r) apply_mask<TransposedBits>(scores[r], visible[r]);
  }

  AL_DEVICE int row(int r) const { return first_row + 8 * r; }
  AL_DEVICE CtaTile tile() const { return CtaTile::of(p, item, 1); }

  AL_DEVICE void add_alibi(const BlockMask& mask, const Floats<2>& factors, Scores& scores) const {
    Floats<2> slopes;
    Array<Floats<kBlocks>, 2> starts;
    AL_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int r = i % 2, block = i / 2;
      slopes[r] = options[row(r)].slope * factors[r];
      starts[r][block] =
          shuffle(mask.first_key, block) + Layout::lane_key() - tile().position(p, row(r));
    }
    const auto add = [&](bool is_symmetric) {
      AL_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i) {
        ScoreMod::template add_distances<Layout, kPerBlock>(
            slopes[i % 2], starts[i % 2][i / 2], is_symmetric, scores[i % 2], i / 2 * kPerBlock);
      }
    };
    p.alibi.is_symmetric ? add(true) : add(false);
  }

  template <class T>
  AL_DEVICE Sm90PrefillBias<T, Shared> bias(int first_key) const {
    const uint32_t thread = ptx::opaque(threadIdx.x), warp = thread / kWaveSize;
    const auto* const rows = options + warp % (4 * Shared::kQueryTiles) * Layout::kRows;
    return {p, shared.staging[warp].bytes, thread % kWaveSize, rows, item, first_key, flags};
  }

  AL_DEVICE void with_bias(const BlockMask& mask, auto use) const {
    if (!ScoreMod::has_bias(p)) return;
    p.bias.rows.dtype == DType::kF32 ? use(bias<float>(mask.first_key))
                                     : use(bias<X>(mask.first_key));
  }
};

}  // namespace aiter_like
