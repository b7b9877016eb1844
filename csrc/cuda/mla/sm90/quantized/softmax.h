// The QK warpgroup's softmax over one work item. A row's keys are spread over all four warps, so
// its `row_max` is in shared memory, and the warps compare maxima only when it must move.
#pragma once

#include "mla/sm90/quantized/scores.h"

namespace aiter_like {

template <class Policy>
class QuantizedSoftmax {
 public:
  using Shared = QuantizedShared<Policy>;
  using Metadata = typename Shared::Metadata;
  static constexpr int kRows = Shared::kRows, kLaneRows = Shared::kLaneRows;

  // The largest P is between 2^kLift and 2^15. fp16 then keeps weights of 2^-32 of it.
  static constexpr int kLift = 15 - kHeadroom;

  AL_DEVICE QuantizedSoftmax(const MLAParams& p, const CtaTile& tile)
      : cursor_(p, tile), first_head_(uniform(tile.query(p, 0).head)) {}

  // Turns the next tile's scores into P, and leaves that in its stage.
  AL_DEVICE void step(const MLAParams& p, bool is_first, TileScores<kLaneRows>& scores,
                      float factor, uint64_t valid, Shared& shared, int stage) {
    Metadata& metadata = shared.metadata[stage];
    const int unmasked = cursor_.unmasked;
    cursor_.advance();
    Floats<kLaneRows> row_max = shared.row_max.of_my_rows();
    if (~valid || unmasked < kTileKeys) [[unlikely]] {
      AL_UNROLL
      for (int k = 0; k < 2; ++k) {
        const int key = TransposedScores::lane_key() + TransposedScores::key(k);
        apply_mask<AccumulatorLayout>(scores.of_key[k],
                                      valid >> key & 1 ? rows_that_see(p, key - unmasked) : 0);
      }
      if (!Shared::kIsFp4 && ~valid) clear_absent_values(shared.stages[stage], valid);
    }

    // Either way the warps meet, so all have read the rope part before P takes its place.
    Floats<kLaneRows> tops;
    AL_UNROLL
    for (int r = 0; r < kLaneRows; ++r) tops[r] = fmaxf(scores.of_key[0][r], scores.of_key[1][r]);
    const bool moves = is_first || would_overflow(tops, factor, row_max);
    if (moves) [[unlikely]] {
      update_max(tops, factor, is_first, shared, metadata);
      row_sums_ = row_sums_ * metadata.rescale.of_my_rows();
      row_max = shared.row_max.of_my_rows();
    }
    ptx::Accumulator<kRows> probs;
    AL_UNROLL
    for (int i = 0; i < 2 * kLaneRows; ++i) {
      const int k = i % 2, r = i / 2;
      probs[k][r] = fast_exp2(exponent(scores.of_key[k][r], factor, row_max[r]));
      row_sums_[r] = fmaf(probs[k][r], scores.weights[k], row_sums_[r]);
    }
    store_transposed<fp16>(probs, shared.stages[stage].rope.bytes);
    if (threadIdx.x % kWarpgroup == 0) metadata.must_rescale = moves && !is_first;
    ptx::fence_async_proxy();
  }

  AL_DEVICE void finish(Shared& shared, Metadata& last) const {
    AL_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      const float total = TransposedScores::row_reduce(row_sums_[i], Sum{});
      if (lane_id() < 4) last.row_sums[transposed_row(i)][wave_id() % 4] = total;
    }
    if (const int row = threadIdx.x % kWarpgroup; row < kRows)
      last.row_max[row] = shared.row_max[row];
  }

 private:
  // A bit for each row that sees the key so far past the end of the first row's range. Each token's
  // range is one key longer.
  AL_DEVICE uint64_t rows_that_see(const MLAParams& p, int past) const {
    const int blind_tokens = min(max(past + 1, 0), kRows);
    const int64_t blind_rows = int64_t{blind_tokens} * p.group.divisor - first_head_;
    return blind_rows >= kRows ? 0 : ~uint64_t{0} << max(int(blind_rows), 0);
  }

  static AL_DEVICE float exponent(float score, float factor, float origin) {
    return Shared::kHasGroups ? score - origin : fmaf(score, factor, -origin);
  }

  // In any lane. As integers, the maximum of three takes one instruction.
  static AL_DEVICE bool would_overflow(const Floats<kLaneRows>& tops, float factor,
                                       const Floats<kLaneRows>& row_max) {
    int most = 0;
    AL_UNROLL
    for (int r = 0; r < kLaneRows; ++r)
      most = max(most, bit_cast<int>(exponent(tops[r], factor, row_max[r])));
    const bool mine = most > bit_cast<int>(float{kLift + kHeadroom});
    return ballot(ptx::sync_named_any(kQkBarrier, kWarpgroup, mine));
  }

  // A row's maximum moves only for its own sake, so its bits do not depend on the other rows.
  static AL_DEVICE void update_max(const Floats<kLaneRows>& tops, float factor, bool is_first,
                                   Shared& shared, Metadata& metadata) {
    AL_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      const float top = TransposedScores::row_reduce(tops[i], Max{});
      if (lane_id() < 4) shared.tops[transposed_row(i)][wave_id() % 4] = top;
    }
    sync_qk_warpgroup();
    if (const int row = threadIdx.x % kWarpgroup; row < kRows) {
      const float before = is_first ? -__FLT_MAX__ : shared.row_max[row];
      const float top = largest(widen(load<4>(shared.tops[row])));
      const bool moves = exponent(top, factor, before) > kLift + kHeadroom;
      const float after = moves ? exponent(top, factor, kLift) : before;
      shared.row_max[row] = after, metadata.rescale[row] = fast_exp2(before - after);
    }
    sync_qk_warpgroup();
  }

  // The rows of absent keys may hold NaN, which a P of zero would not hide. A warp clears those
  // that it has scored.
  static AL_DEVICE void clear_absent_values(typename Shared::Stage& stage, uint64_t valid) {
    const int first = wave_id() % 4 * kWarpKeys;
    char* const mine = stage.latent[lane_id() / 8].bytes + lane_id() % 8 * 16;
    sync_wave();
    AL_NO_UNROLL
    for (int key = first; key < first + kWarpKeys; ++key) {
      if (!(valid >> key & 1))
        store(reinterpret_cast<float*>(mine + key * SmemTileSw128::kRowBytes), Packed<float, 4>{});
    }
  }

  Floats<kLaneRows> row_sums_{};  // of this lane's keys
  KeyTileCursor<typename Policy::Mask> cursor_;
  int first_head_;
};

}  // namespace aiter_like
