// How a warp of Hopper's prefill brings its rows of a bias to its scores.
//
// Read straight into the accumulator's layout, a bias would take eight lines for each load. So the
// warp copies it to shared memory, in whole chunks of 16 bytes, wherever in one a row starts. There
// is room for one round, which is a tile of 16-bit values or half a tile of fp32. Once it has read
// a round, it starts on the next.
#pragma once

#include "attention/sm90/shared.h"

namespace aiter_like {

template <class T, class Shared>
struct Sm90PrefillBias {
  using Layout = AccumulatorLayout;
  using Scores = ptx::Accumulator<Shared::kKeys>;
  static constexpr bool kIsWide = sizeof(T) == 4;
  static constexpr int kBlocks = std::max(Shared::kBlocks >> kIsWide, 1);  // in a round
  static constexpr bool kHasLdmatrix = !kIsWide && !Shared::kHasFp8;       // as registers allow
  static constexpr int kPitch = Shared::kBiasPitch * sizeof(T), kPerBlock = kBlockRows / 4;
  static constexpr int kBlockBytes = kBlockRows * sizeof(T), kRoundBytes = kBlocks * kBlockBytes;

  const Sm90PrefillParams& p;
  const char* staging;
  uint32_t lane;
  const typename Shared::RowOptions* options;  // of the warp's rows
  const ScaledItem& item;
  int first_key;  // of this lane's block
  uint32_t flags;

  // Its first round must have been started.
  AL_DEVICE void add(const Floats<2>& factors, Scores& scores) const {
    AL_UNROLL
    for (int first = 0; first < Shared::kBlocks; first += kBlocks) {
      read([&](int pair, const Floats<2>& values) {
        const int r = pair % 2, at = first * kPerBlock + pair / 2 * 2;
        for (int i = 0; i < 2; ++i)
          scores[r][at + i] = fmaf(values[i], factors[r], scores[r][at + i]);
      });
      ptx::pin(scores);
      const bool ends_tile = first + kBlocks == Shared::kBlocks;
      if (!Shared::kLacksRegisters && flags & KeyTile::kIsFollowed) {
        start_run(ends_tile ? -Shared::kKeys : kBlocks * kBlockRows);
      } else if (!ends_tile) {
        start(kBlocks);
      }
    }
  }

  AL_DEVICE void start(int first_block) const {
    const int part = lane % 4;
    sync_wave();
    AL_NO_UNROLL
    for (int r = 0; r < 2; ++r) {
      const char* const bias = row(r);
      const int skew = skew_of(bias), end = bias ? item.keys * int(sizeof(T)) + skew : 0;
      const auto copy = [&](int block, int key, int offset) {
        const int from = key * int(sizeof(T)) + offset;
        ptx::copy_up_to_16_async(ptx::shared_address(staged(block, r)) + offset, bias - skew + from,
                                 min(max(end - from, 0), 16));
      };
      Array<int, kBlocks> firsts;  // all first: shuffles would queue behind copies
      AL_UNROLL
      for (int i = 0; i < kBlocks; ++i) firsts[i] = shuffle(first_key, first_block + i);
      AL_UNROLL
      for (int at = 0; at < kRoundBytes; at += 64)
        copy(at / kBlockBytes, firsts[at / kBlockBytes], at % kBlockBytes + part * 16);
      if (Shared::kLacksRegisters) sync_wave();  // or the next address is computed too soon
      if (skew && uint32_t(part - first_block) < kBlocks) copy(part, first_key, kBlockBytes);
    }
    ptx::commit_copies();
  }

 private:
  AL_DEVICE const char* staged(int block, int r) const {
    return staging + (block % kBlocks * Layout::kRows + lane / 4 + 8 * r) * kPitch;
  }

  // Null for zeros.
  AL_DEVICE const char* row(int r) const { return options[lane / 4 + 8 * r].bias; }

  static AL_DEVICE int skew_of(const char* row) { return uintptr_t(row) % 16; }

  // `start` in fewer instructions, for adjacent keys that all exist. They start so far from the
  // tile's first.
  AL_DEVICE void start_run(int ahead) const {
    const int part = lane % 4, first = first_key - lane % Shared::kBlocks * kBlockRows + ahead;
    const Array<const char*, 2> rows{row(0), row(1)};
    const int bytes_left = (item.keys - first) * sizeof(T);
    AL_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int skew = skew_of(rows[r]);
      const char* const from = rows[r] - skew + uint32_t(first) * sizeof(T);
      AL_UNROLL
      for (int at = 0; at < kRoundBytes; at += 64) {
        ptx::copy_16_async(
            ptx::shared_address(staged(at / kBlockBytes, r)) + at % kBlockBytes + part * 16,
            from + at + part * 16, rows[r]);
      }
      if (const int at = (part + 1) * kBlockBytes; skew && part < kBlocks) {
        ptx::copy_up_to_16_async(ptx::shared_address(staged(part, r)) + kBlockBytes, from + at,
                                 min(bytes_left + skew - at, 16));
      }
    }
    ptx::commit_copies();
  }

  AL_DEVICE const T* pair_at(int i, int skew) const {
    return reinterpret_cast<const T*>(staged(i / 8, i % 2) + skew) + lane % 4 * 2 +
           Layout::key(i / 2 % 4 * 2);
  }

  // Calls `use(i, values)` for each pair of a round, in the order of ldmatrix.
  AL_DEVICE void read(auto use) const {
    ptx::wait_for_copies<0>();
    sync_wave();
    if (kHasLdmatrix && p.has_aligned_bias) {
      const uint32_t mine = ptx::shared_address(staging) + lane % 16 * kPitch + lane / 16 * 16;
      AL_UNROLL
      for (int step = 0; step < 2 * kBlocks; ++step) {
        const auto pairs = ptx::ldmatrix(mine + step / 2 * Layout::kRows * kPitch + step % 2 * 32);
        AL_UNROLL
        for (int i = 0; i < 4; ++i) use(4 * step + i, unpack_pair(typename Shared::X{}, pairs[i]));
      }
    } else if (kIsWide && !Shared::kHasFp8 && p.has_aligned_bias) {
      AL_UNROLL
      for (int i = 0; i < kBlocks * kPerBlock; ++i) use(i, widen(load<2>(pair_at(i, 0))));
    } else {
      AL_UNROLL
      for (int i = 0; i < kBlocks * kPerBlock; ++i) {
        const T* const two = pair_at(i, skew_of(row(i % 2)));
        use(i, {widen(two[0]), widen(two[1])});
      }
    }
    sync_wave();
  }
};

}  // namespace aiter_like
