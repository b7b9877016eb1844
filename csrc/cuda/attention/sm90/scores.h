// What a consumer of Hopper's prefill does to a tile's scores before their softmax: the soft cap,
// ALiBi, the bias, and then the mask.
//
// Four lanes share two rows. The i-th of them works out which keys of block i those rows see.
#pragma once

#include <ptx/core.h>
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
      if (ScoreMod::has_bias(p)) {
        has_plain_bias()  ? start_plain_bias(mask)
        : has_wide_bias() ? start_bias<float>(mask, 0)
                          : start_bias<X>(mask, 0);
      }
      AL_UNROLL
      for (int r = 0; r < 2; ++r) {
        if (flags & KeyTile::kIsPartial && valid)
          mask.listed[r] = Mask::word(p, p.lists.words + options[row(r)].words, at, first_key);
      }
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
      if (ScoreMod::has_bias(p)) {
        has_plain_bias()  ? add_plain_bias(scale, scores)
        : has_wide_bias() ? add_bias<float>(mask, scale, scores)
                          : add_bias<X>(mask, scale, scores);
      }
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
      if (skew && uint32_t(part - first_block) < kCount) copy(part, mask.first_key, kBlockBytes);
    }
    ptx::commit_copies();
  }

  // The same in fewer instructions, for aligned 16-bit rows whose keys all exist.
  AL_DEVICE bool has_plain_bias() const {
    if (Shared::kHasFp8 && Shared::Values::kSubtiles > 2)
      return false;  // it has no registers to spare
    return p.has_aligned_bias && !(flags & KeyTile::kIsCut);
  }

  AL_DEVICE void start_plain_bias(const BlockMask& mask) const {
    const int offset = lane_id() % 4 * 16;
    const Array<const char*, 2> rows{options[row(0)].bias, options[row(1)].bias};
    Array<uint32_t, kBlocks> firsts;  // all first: shuffles would queue behind copies
    AL_UNROLL
    for (int block = 0; block < kBlocks; ++block)
      firsts[block] = shuffle(mask.first_key, block) * sizeof(X) + offset;
    sync_wave();
    AL_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      ptx::copy_16_async(ptx::shared_address(staged_bias<X>(i / 2, i % 2)) + offset,
                         rows[i % 2] + firsts[i / 2], rows[0]);
    }
    ptx::commit_copies();
  }

  AL_DEVICE void add_plain_bias(const Floats<2>& scale, Scores& scores) const {
    constexpr int kPitch = Shared::kBiasPitch * sizeof(X);
    const Floats<2> factors{fast_reciprocal(scale[0]), fast_reciprocal(scale[1])};
    const uint32_t mine = ptx::shared_address(&shared.staging[wave_id()]) +
                          lane_id() % 16 * kPitch + lane_id() / 16 * 16;
    ptx::wait_for_copies<0>();
    sync_wave();
    AL_UNROLL
    for (int step = 0; step < 2 * kBlocks; ++step) {
      const auto pairs = ptx::ldmatrix(mine + step / 2 * Layout::kRows * kPitch + step % 2 * 32);
      AL_UNROLL
      for (int i = 0; i < 8; ++i) {
        float& score = scores[i / 2 % 2][step * 4 + i / 4 * 2 + i % 2];
        score = fmaf(unpack_pair(X{}, pairs[i / 2])[i % 2], factors[i / 2 % 2], score);
      }
    }
    sync_wave();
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
