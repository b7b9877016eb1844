// Puts the positions that top-k selected in descending order of score, and writes the results.
//
// A bitonic network in the form whose every comparison points the same way: each merge first pairs
// i with its mirror image, then with i ^ stride for halving strides. So a k that is no power of two
// needs no padding in memory. Steps that stay within a tile run in registers, three at a time, and
// the others take a launch each. Only positions move, in place, so there is no scratch. Bound by
// the comparisons.
#pragma once

#include <bit>

#include "kernels/topk/result.h"

namespace aiter_like {

struct TopKSortStep : TopKParams {
  int merged;  // the length of the sorted runs that this merge, or the last of several, makes
  int stride;  // of a step between tiles
  FastDiv blocks_per_row;

  // Larger ranks come first. The filler's is 0.
  AL_DEVICE uint64_t rank_of(const ScoreRow& row, int position) const {
    const uint64_t key = key_of(row[max(position, 0)]);
    return position < 0 ? 0 : key << 32 | uint32_t(prefer_last ? position : ~position);
  }

  AL_DEVICE int position_of(uint64_t rank) const {
    return rank == 0 ? -1 : prefer_last ? int(rank) : ~int(rank);
  }
};

struct TopKSortTile {
  static constexpr int kHeld = 8, kHalf = kHeld / 2;  // ranks in a thread's registers
  static constexpr int kThreads = 512, kMinBlocks = 2, kTile = kThreads * kHeld;
  using Held = Array<uint64_t, kHeld>;

  struct Shared {
    uint64_t ranks[kTile + kTile / 16];  // the gaps spread a wave over the banks

    AL_DEVICE uint64_t& operator[](uint32_t i) { return ranks[i + i / 16]; }
  };

  // A step for each mask, which puts the larger of `held[i]` and `held[i ^ mask]` first.
  template <int kMask, int... kLater>
  static AL_DEVICE void order(Held& held) {
    AL_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const uint64_t a = held[i], b = held[i ^ kMask];
      if (i < (i ^ kMask)) held[i] = a < b ? b : a, held[i ^ kMask] = a < b ? a : b;
    }
    if constexpr (sizeof...(kLater) > 0) order<kLater...>(held);
  }

  // The steps at 4, 2 and 1 times `stride`. A step that was already taken changes nothing.
  static AL_DEVICE void three_steps(int stride, bool is_mirrored, Shared& shared) {
    const int low = threadIdx.x & (stride - 1), first = (threadIdx.x - low) * kHeld + low;
    const int mirror = is_mirrored ? kHalf * stride - 1 : 0;
    Held held;
    AL_UNROLL
    for (int i = 0; i < kHeld; ++i)
      held[i] = shared[(first + i * stride) ^ (i < kHalf ? 0 : mirror)];
    order<4, 2, 1>(held);
    AL_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      shared[(first + i * stride) ^ (i < kHalf ? 0 : mirror & (stride - 1))] = held[i];
    }
  }

  static AL_DEVICE void run(const TopKSortStep& p, Shared& shared) {
    const auto [row, tile] = p.blocks_per_row.divmod(blockIdx.x);
    const ScoreRow scores = candidates(p, row);
    const TopKResult result(p, row, scores);
    const int start = tile * kTile, count = min(p.k - start, int{kTile});
    const int size = min(p.merged, int{kTile});
    const bool has_work = int(threadIdx.x) * kHeld < size;
    Array<int, kHeld> positions;
    AL_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int item = threadIdx.x * kHeld + i;
      positions[i] = item < count ? result.position(start + item) : -1;
    }
    Held held;
    AL_UNROLL
    for (int i = 0; i < kHeld; ++i) held[i] = p.rank_of(scores, positions[i]);
    if (p.merged <= kTile) order<1, 3, 1, 7, 2, 1>(held);
    AL_UNROLL
    for (int i = 0; i < kHeld; ++i) shared[threadIdx.x * kHeld + i] = held[i];
    sync_block();

    for (int merged = p.merged > kTile ? p.merged : 2 * kHeld; merged <= p.merged; merged *= 2) {
      AL_NO_UNROLL
      for (int span = min(merged, size); span > 1; span /= kHeld) {
        if (has_work) three_steps(max(span / kHeld, 1), span == merged, shared);
        sync_block();
      }
    }

    TopKResult::each_batch(
        count, start, [&](int item) { return p.position_of(shared[item]); },
        [&](auto places, auto sorted) {
          p.merged >= p.k ? result.finish(places, sorted) : result.set_indices(places, sorted);
        });
  }
};

struct TopKSortAcrossTiles {
  static constexpr int kThreads = 512;

  static AL_DEVICE void run(const TopKSortStep& p) {
    const auto [row, part] = p.blocks_per_row.divmod(blockIdx.x);
    const int pair = part * kThreads + threadIdx.x, first = 2 * pair - (pair & (p.stride - 1));
    const int second = first ^ (2 * p.stride == p.merged ? p.merged - 1 : p.stride);
    if (second >= p.k) return;
    const ScoreRow scores = candidates(p, row);
    const TopKResult result(p, row, scores);
    const int a = result.position(first), b = result.position(second);
    if (p.rank_of(scores, a) >= p.rank_of(scores, b)) return;
    result.set_index(first, b);
    result.set_index(second, a);
  }
};

inline void launch_top_k_sort(const TopKParams& p, const Stream& stream) {
  constexpr int kTile = TopKSortTile::kTile;
  const int64_t rows = p.input.count;
  const int size = std::bit_ceil(unsigned(p.k)), tiles = ceil_div(p.k, kTile);
  const int threads =
      round_up(ceil_div(size < kTile ? size : kTile, TopKSortTile::kHeld), kWaveSize);
  for (int merged = size < kTile ? size : kTile; merged <= size; merged *= 2) {
    for (int stride = merged / 2; stride >= kTile; stride /= 2) {
      const int blocks = size / 2 / TopKSortAcrossTiles::kThreads;
      launch_kernel<TopKSortAcrossTiles>(
          {rows * blocks}, TopKSortStep{p, merged, stride, FastDiv::by(blocks)}, stream);
    }
    launch_kernel<TopKSortTile>({rows * tiles, 1, threads},
                                TopKSortStep{p, merged, 0, FastDiv::by(tiles)}, stream);
  }
}

}  // namespace aiter_like
