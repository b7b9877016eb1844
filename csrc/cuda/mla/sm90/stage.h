// What Hopper's MLA kernels share: 64 rows in shared memory, and what goes round a ring with them.
#pragma once

#include "kernels/attention/common/policy.h"
#include "kernels/attention/common/profile.h"
#include "kernels/attention/mla/scales.h"
#include "kernels/attention/mla/tiles.h"
#include "sm90/pipeline.h"

namespace aiter_like {

// 64 query or key rows: the latent part, then the rope part.
struct MLAStage {
  static constexpr int kRows = SmemTileSw128::kRows, kSteps = SmemTileSw128::kColumns / 16;
  static constexpr int kLastSubtile = kMLAMaxLatent / SmemTileSw128::kColumns;

  SmemTileSw128 subtiles[kLastSubtile + 1];

  AL_DEVICE uint32_t address(int subtile = 0) const {
    return ptx::shared_address(&subtiles[subtile]);
  }

  // Where the `step`-th 16 columns start.
  static AL_DEVICE constexpr uint32_t step_offset(int step) {
    return step / kSteps * SmemTileSw128::kBytes + step % kSteps * 32;
  }

  // For the whole block. Scores always span 512 columns, so those past `width` stay zero for good.
  AL_DEVICE void clear_unused(int width) {
    AL_NO_UNROLL
    for (int at =
             ceil_div(width, SmemTileSw128::kColumns) * SmemTileSw128::kBytes + threadIdx.x * 16;
         at < kLastSubtile * SmemTileSw128::kBytes; at += blockDim.x * 16) {
      store(reinterpret_cast<float*>(reinterpret_cast<char*>(this) + at), Packed<float, 4>{});
    }
  }
};

// What goes round the ring beside a stage.
struct StageMetadata {
  float rescale[MLAStage::kRows];  // for each row's output so far
  union {
    uint64_t valid;  // a bit for each key
    uint8_t valid_bytes[8];
  };
  // Every thread arrives for itself. compute-sanitizer cannot follow one lane that does so for its
  // warp, and would report these fields as races.
  Barrier full, has_probs;
};

// A block reads its first item, then where that item's keys are, then the keys. This draws the
// first two into L2 side by side. Being only hints, they need not await the kernel before.
template <class Keys>
AL_DEVICE void prefetch_first_reads(const auto& p) {
  constexpr int kLines = 8;  // of the table, for each block
  if (threadIdx.x >= kLines) return;
  ptx::prefetch_to_l2(p.schedule.items + blockIdx.x);
  const auto [table, rows, entries] = Keys::table(p);
  const int64_t bytes = max(rows * table.byte_stride[0], entries * table.byte_stride[1]);
  const int64_t at = (blockIdx.x * kLines + threadIdx.x) * 128;
  if (at < bytes || threadIdx.x == 0) ptx::prefetch_to_l2(table.data + (at < bytes ? at : 0));
}

// An item with no keys still has one tile, all hidden.
AL_DEVICE int key_tiles(const CtaTile& tile) {
  return uniform(max(ceil_div(tile.key_end - tile.key_begin, MLAStage::kRows), 1));
}

// Follows a work item's key tiles, in one register, to know which of them the mask may cut.
template <class Mask>
struct KeyTileCursor {
  int unmasked;  // keys from this tile's first to the end of the first row's range

  AL_DEVICE KeyTileCursor(const auto& p, const CtaTile& tile)
      : unmasked(uniform(Mask::range(p, tile, 0).end - tile.key_begin)) {}

  AL_DEVICE bool is_cut_at_end() const { return Mask::kHidesKeys && unmasked < MLAStage::kRows; }

  // The last row's token is fewer than kRows after the first's.
  AL_DEVICE bool is_cut_at_begin(const AttentionCore& p) const {
    constexpr bool kHasWindow = std::is_same_v<typename Mask::Range, KeyRange<true>>;
    return kHasWindow && uint32_t(unmasked + MLAStage::kRows) > uint32_t(p.requests.window_left);
  }

  AL_DEVICE int first_key(const auto& p, const CtaTile& tile) const {
    return Mask::range(p, tile, 0).end - unmasked;
  }

  AL_DEVICE uint64_t in_range(const auto& p, const CtaTile& tile, int row) const {
    return Mask::range(p, tile, row).template bits_from<uint64_t>(first_key(p, tile));
  }

  AL_DEVICE void advance() { unmasked -= MLAStage::kRows; }
};

// The first steps of a stage's rows, in a warpgroup's registers. wgmma then reads less.
template <int kSteps>
struct HeldRows {
  Array<Array<uint32_t, 4>, kSteps> steps;

  AL_DEVICE void take(const MLAStage& stage) {
    AL_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      steps[i] = ptx::ldmatrix(stage.address(i / MLAStage::kSteps) +
                               SmemTileSw128::ldmatrix_offset(i % MLAStage::kSteps));
    }
  }
};

template <>
struct HeldRows<0> {
  AL_DEVICE void take(const MLAStage&) {}
};

// Multiplies all columns of two stages' rows: `sums` is `rows` by `columns`.
template <class X, class Sums, int kHeld = 0>
AL_DEVICE void multiply_stages(Sums& sums, const MLAStage& rows, const MLAStage& columns, int width,
                               const HeldRows<kHeld>& held = {}) {
  const Descriptor a = Descriptor::of(rows.address()), b = Descriptor::of(columns.address());
  const auto multiply = [&](int step, bool add) {
    const uint32_t offset = MLAStage::step_offset(step);
    if constexpr (kHeld > 0) {
      if (step < kHeld) return ptx::wgmma(X{}, sums, held.steps[step], b + offset, add);
    }
    ptx::wgmma(X{}, sums, a + offset, b + offset, add);
  };
  constexpr int kMostSteps = MLAStage::kLastSubtile * MLAStage::kSteps;
  const bool is_wide = width > kMLAMaxLatent;
  ptx::fence_async_proxy();
  if (is_wide) {  // first: after a branch, ptxas would end the group with an idle product
    ptx::wgmma_begin();
    AL_UNROLL
    for (int i = 0; i < MLAStage::kSteps; ++i) multiply(kMostSteps + i, i > 0);
  }
  ptx::wgmma_begin();
  AL_UNROLL
  for (int i = 0; i < kMostSteps; ++i) multiply(i, i > 0 || is_wide);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
}

// For the result of `multiply_stages`.
template <class X, class Sums>
AL_DEVICE void apply_deferred_scales(const auto& p, const DeferredScales& scales, Sums& sums,
                                     const MLAStage& rows, const MLAStage& columns) {
  if (!p.defers_scales) return;
  scales.apply(sums, [&] {
    const int rope = uint32_t(p.sources[0].latent.width) / SmemTileSw128::kColumns;
    ptx::pin(sums);
    ptx::wgmma_begin();
    AL_UNROLL
    for (int i = 0; i < MLAStage::kSteps; ++i) {
      ptx::wgmma(X{}, sums, Descriptor::of(rows.address(rope)) + i * 32,
                 Descriptor::of(columns.address(rope)) + i * 32);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
  });
}

// A real loop, which turns the scores round, needs few registers beside them.
template <class ScoreMod, int kCount>
AL_DEVICE void cap_scores(const auto& p, Array<Floats<kCount>, 2>& sums) {
  if (!ScoreMod::has_cap(p)) [[likely]]
    return;
  auto runs = bit_cast<Array<Floats<4>, kCount / 2>>(sums);
  AL_NO_UNROLL
  for (int turn = 0; turn < kCount / 2; ++turn) {
    Floats<4> first = runs[0];
    ScoreMod::template cap<4>(first, p.sm_scale, p.soft_cap);
    AL_UNROLL
    for (int i = 1; i < kCount / 2; ++i) runs[i - 1] = runs[i];
    runs[kCount / 2 - 1] = first;
  }
  sums = bit_cast<Array<Floats<kCount>, 2>>(runs);
}

}  // namespace aiter_like
