// What a consumer of Hopper's prefill does to a tile's scores before their softmax: the soft cap,
// ALiBi, the bias, and then the mask.
//
// Four lanes share two rows. The i-th of them works out which keys of block i those rows see.
#pragma once

#include <ptx/tanh.h>
#include <ptx/words.h>

#include "attention/sm90/shared.h"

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

  // Starts the loads from global memory, if there are any.
  AL_DEVICE BlockMask prepare() const {
    const int block = lane_id() % kBlocks;
    const auto [first_key, valid] =
        shuffle(lane_id() < KeyTile::kReaders ? keys.blocks[block] : KeyTile::Block{}, block);
    BlockMask mask{first_key, {}, {~0u, ~0u}};
    AL_UNROLL
    for (int r = 0; r < 2; ++r) {
      const auto range =
          Shared::kHasOptions ? options[row(r)].range : Mask::range(p, tile(), row(r));
      mask.visible[r] = valid & range.bits_from(first_key);
    }
    if constexpr (Shared::kHasOptions) {
      if (Mask::has_bits(p)) load_bits(mask, block);
      if (ScoreMod::has_bias(p))
        has_wide_bias() ? start_bias<float>(mask, 0) : start_bias<X>(mask, 0);
    }
    return mask;
  }

  // A cap leaves tanh alone. `score_scale` is that of Q K, and `scale` that of what this leaves.
  AL_DEVICE void apply(const BlockMask& mask, auto score_scale, const Floats<2>& scale,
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
      if (ScoreMod::has_alibi(p)) add_alibi(mask, scale, scores);
      if (ScoreMod::has_bias(p))
        has_wide_bias() ? add_bias<float>(mask, scale, scores) : add_bias<X>(mask, scale, scores);
    }
  }

  AL_DEVICE void hide(const BlockMask& mask, Scores& scores) const {
    AL_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      if (!(flags >> block & 1)) continue;
      AL_UNROLL
      for (int r = 0; r < 2; ++r) {
        const uint32_t visible =
            shuffle(mask.visible[r] & mask.listed[r], lane_id() / 4 * 4 + block);
        apply_mask<Layout, kPerBlock>(scores[r], visible, block * kPerBlock);
      }
    }
  }

  AL_DEVICE int row(int r) const { return first_row + 8 * r; }
  AL_DEVICE CtaTile tile() const { return CtaTile::of(p, item, 1); }

  AL_DEVICE void load_bits(BlockMask& mask, int block) const {
    const int at = read_metadata(&keys.at) + block * kBlockRows;
    AL_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (!(flags >> block & 1) || !mask.visible[r]) continue;
      if (Mask::has_list(p))
        mask.listed[r] = Mask::word(p, options[row(r)].words, at, mask.first_key);
      if (p.tree.columns) mask.visible[r] &= Mask::tree_bits(p, tile(), row(r), mask.first_key);
    }
  }

  AL_DEVICE void add_alibi(const BlockMask& mask, const Floats<2>& scale, Scores& scores) const {
    const CtaTile now = tile();
    AL_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const int first_key = shuffle(mask.first_key, block);
      AL_UNROLL
      for (int r = 0; r < 2; ++r) {
        ScoreMod::template add_alibi<Layout, kPerBlock>(p, now, row(r), first_key, scale[r],
                                                        scores[r], block * kPerBlock);
      }
    }
  }

  // Read straight into the accumulator's layout, a bias would take eight lines for each load. So a
  // warp copies its rows to shared memory, in whole chunks of 16 bytes, wherever in one a row
  // starts. There is room for a tile's 16-bit bias, and fp32 takes two rounds.
  AL_DEVICE bool has_wide_bias() const { return p.bias.rows.dtype == DType::kF32; }

  template <class T>
  static constexpr int kBlocksInRound = std::max<int>(kBlocks * 2 / sizeof(T), 1);

  template <class T>
  AL_DEVICE char* staged_bias(int block, int r) const {
    return shared.staging[wave_id()].bytes +
           (block % kBlocksInRound<T> * Layout::kRows + Layout::row(r)) * Shared::kBiasPitch *
               sizeof(T);
  }

  AL_DEVICE int bias_skew(int r) const { return uintptr_t(options[row(r)].bias) % 16; }

  template <class T>
  AL_DEVICE void start_bias(const BlockMask& mask, int first_block) const {
    constexpr int kBlockBytes = kBlockRows * sizeof(T), kCount = kBlocksInRound<T>;
    const int part = lane_id() % 4;
    sync_wave();
    AL_UNROLL
    for (int r = 0; r < 2; ++r) {
      const char* const bias = options[row(r)].bias;
      const int skew = bias_skew(r), end = bias ? item.keys * int(sizeof(T)) + skew : 0;
      const auto copy = [&](int block, int first_key, int offset) {
        const int from = first_key * int(sizeof(T)) + offset;
        ptx::copy_up_to_16_async(ptx::shared_address(staged_bias<T>(block, r)) + offset,
                                 bias - skew + from, min(max(end - from, 0), 16));
      };
      AL_UNROLL
      for (int block = first_block; block < first_block + kCount; ++block) {
        const int first_key = shuffle(mask.first_key, block);
        AL_UNROLL
        for (int offset = 0; offset < kBlockBytes; offset += 64)
          copy(block, first_key, offset + part * 16);
      }
      if (uint32_t(part - first_block) >= kCount) continue;
      if (skew) copy(part, mask.first_key, kBlockBytes);
      const int next = (mask.first_key - Shared::kKeys) * int(sizeof(T));
      AL_UNROLL
      for (int offset = 0; offset < kBlockBytes; offset += 64) {
        if (uint32_t(next + offset) < uint32_t(end - skew))
          ptx::prefetch_to_l2(bias + next + offset);
      }
    }
    ptx::commit_copies();
  }

  template <class T>
  AL_DEVICE void add_bias(const BlockMask& mask, const Floats<2>& scale, Scores& scores) const {
    AL_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      if (block % kBlocksInRound<T> == 0) {
        if (block > 0) start_bias<T>(mask, block);
        ptx::wait_for_copies<0>();
        sync_wave();
      }
      AL_UNROLL
      for (int r = 0; r < 2; ++r) {
        const T* const bias = reinterpret_cast<const T*>(staged_bias<T>(block, r) + bias_skew(r)) +
                              Layout::lane_key();
        const float factor = fast_reciprocal(scale[r]);
        AL_UNROLL
        for (int i = 0; i < kPerBlock; ++i) {
          float& score = scores[r][block * kPerBlock + i];
          score = fmaf(widen(bias[Layout::key(i)]), factor, score);
        }
      }
    }
    sync_wave();
  }
};

}  // namespace aiter_like
