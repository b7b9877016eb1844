// The softmax of the fp8 MLA kernel over one work item. A row's keys are spread over all four QK
// warps, so its `row_max` is in shared memory, and the warps compare maxima only when it must move.
#pragma once

#include "mla/sm90/fp8/scores.h"

namespace aiter_like {

template <class Policy>
class Fp8Softmax {
 public:
  using Shared = Fp8Shared<Policy>;
  using Metadata = typename Shared::Metadata;
  static constexpr int kRows = Shared::kRows, kLaneRows = Shared::kLaneRows;

  // The largest P is between 2^kLift and 2^15. fp16 then keeps weights of 2^-32 of it.
  static constexpr int kLift = 15 - kHeadroom;

  AL_DEVICE Fp8Softmax(const MLAParams& p, const CtaTile& tile)
      : cursor_(p, tile), first_head_(uniform(tile.query(p, 0).head)) {}

  // Turns the next tile's scores into P, and leaves that in its stage.
  AL_DEVICE void step(const MLAParams& p, bool is_first, TileScores<kLaneRows>& scores,
                      uint64_t valid, Shared& shared, int stage) {
    Metadata& metadata = shared.metadata[stage];
    if (kRows == 64) row_max_ = shared.row_max.of_my_rows();  // Q K needed its registers
    if (~valid || cursor_.unmasked < Fp8Stage::kKeys) [[unlikely]] {
      AL_UNROLL
      for (int k = 0; k < 2; ++k) {
        const int key = TransposedScores::lane_key() + TransposedScores::key(k);
        apply_mask<AccumulatorLayout>(scores.of_key[k],
                                      valid >> key & 1 ? rows_that_see(p, key) : 0);
      }
      if (~valid) clear_absent_values(shared.stages[stage], valid);
    }
    cursor_.advance();

    // Either way the warps meet, so all have read the rope part before P takes its place.
    const bool moves = is_first || must_rescale(scores);
    if (moves) [[unlikely]]
      update_max(scores, is_first, shared, metadata);
    ptx::Accumulator<kRows> probs;
    AL_UNROLL
    for (int i = 0; i < 2 * kLaneRows; ++i) {
      const int k = i % 2, r = i / 2;
      probs[k][r] = fast_exp2(scores.of_key[k][r] - row_max_[r]);
      row_sums_[r] = fmaf(probs[k][r], scores.weights[k], row_sums_[r]);
    }
    store_transposed<fp16>(probs, shared.stages[stage].rope.bytes);
    if (threadIdx.x == 0) metadata.must_rescale = moves && !is_first;
    ptx::fence_async_proxy();
  }

  AL_DEVICE void finish(Shared& shared, Metadata& last) const {
    AL_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      const float total = TransposedScores::row_reduce(row_sums_[i], Sum{});
      if (lane_id() < 4) last.row_sums[transposed_row(i)][wave_id()] = total;
    }
    if (threadIdx.x < kRows) last.row_max[threadIdx.x] = shared.row_max[threadIdx.x];
  }

 private:
  // A bit for each row whose range holds this key of the tile. Each token's range is one key
  // longer.
  AL_DEVICE uint64_t rows_that_see(const MLAParams& p, int key) const {
    const int blind_tokens = min(max(key + 1 - cursor_.unmasked, 0), kRows);
    const int64_t blind_rows = int64_t{blind_tokens} * p.group.divisor - first_head_;
    return blind_rows >= kRows ? 0 : ~uint64_t{0} << max(int(blind_rows), 0);
  }

  AL_DEVICE bool must_rescale(const TileScores<kLaneRows>& scores) const {
    Floats<4> tops = filled<4>(-kInfinity);  // four short chains
    AL_UNROLL
    for (int i = 0; i < 2 * kLaneRows; ++i)
      tops[i % 4] = fmaxf(tops[i % 4], scores.of_key[i % 2][i / 2] - row_max_[i / 2]);
    return ballot(ptx::sync_named_any(kQkBarrier, kWarpgroup, largest(tops) > kLift + kHeadroom));
  }

  AL_DEVICE void update_max(const TileScores<kLaneRows>& scores, bool is_first, Shared& shared,
                            Metadata& metadata) {
    AL_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      const float top =
          TransposedScores::row_reduce(fmaxf(scores.of_key[0][i], scores.of_key[1][i]), Max{});
      if (lane_id() < 4) shared.tops[transposed_row(i)][wave_id()] = top;
    }
    sync_qk_warpgroup();
    if (const int row = threadIdx.x; row < kRows) {
      const float before = is_first ? -__FLT_MAX__ : shared.row_max[row];
      const float after = fmaxf(before, largest(widen(load<4>(shared.tops[row]))) - kLift);
      shared.row_max[row] = after, metadata.rescale[row] = fast_exp2(before - after);
    }
    sync_qk_warpgroup();
    row_sums_ = row_sums_ * metadata.rescale.of_my_rows();
    row_max_ = shared.row_max.of_my_rows();
  }

  // The rows of absent keys may hold NaN, which a P of zero would not hide. A warp clears those
  // that it has scored.
  static AL_DEVICE void clear_absent_values(Fp8Stage& stage, uint64_t valid) {
    const int first = wave_id() * Fp8Stage::kWarpKeys;
    char* const mine = stage.latent[lane_id() / 8].bytes + lane_id() % 8 * 16;
    sync_wave();
    AL_NO_UNROLL
    for (int key = first; key < first + Fp8Stage::kWarpKeys; ++key) {
      if (!(valid >> key & 1))
        store(reinterpret_cast<float*>(mine + key * SmemTileSw128::kRowBytes), Packed<float, 4>{});
    }
  }

  Floats<kLaneRows> row_max_{};
  Floats<kLaneRows> row_sums_{};  // of this lane's keys
  KeyTileCursor<typename Policy::Mask> cursor_;
  int first_head_;
};

}  // namespace aiter_like
