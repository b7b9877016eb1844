// What Hopper's two MLA kernels for 64 rows share. A block works on 64 keys at a time, and its
// warpgroups pass a ring of stages round:
//
//   loading  --full-->  QK warpgroup  --has_probs-->  two PV warpgroups  -->  loading
//
// The QK warpgroup multiplies queries by keys, and writes P over the stage's last subtile, which no
// value lies in. Each PV warpgroup owns 256 output columns.
#pragma once

#include "mla/sm90/stage.h"

namespace aiter_like {

enum MLANamedBarrier { kQkOnly = 1, kPvOnly, kNormalizeWasRead };

// The r-th of this lane's two rows of the tile.
AL_DEVICE int tile_row(int r) {
  return wave_id() % 4 * AccumulatorLayout::kRows + AccumulatorLayout::row(r);
}

// The QK warpgroup's softmax over one work item.
template <class Policy>
class QkSoftmax {
 public:
  AL_USE_POLICY(Policy);
  using Layout = AccumulatorLayout;
  using Scores = ptx::Accumulator<MLAStage::kRows>;

  AL_DEVICE QkSoftmax(const Params& p, const CtaTile& tile) : cursor_(p, tile) {}

  // Turns the next tile's scores into P, and leaves that in its stage.
  AL_DEVICE void step(const Params& p, int item, Scores& scores, MLAStage& stage,
                      StageMetadata& metadata) {
    if (~metadata.valid || cursor_.is_cut_at_end() || cursor_.is_cut_at_begin(p)) [[unlikely]] {
      const CtaTile tile = MlaTiles<Policy>::read(p, item);
      AL_UNROLL
      for (int r = 0; r < 2; ++r) {
        apply_mask<Layout>(scores[r], metadata.valid & cursor_.in_range(p, tile, tile_row(r)));
      }
    }
    cursor_.advance();
    AL_UNROLL
    for (int r = 0; r < 2; ++r) {
      max_logits_[r].see(scores[r]);
      const float factor = softmax_[r].update(scores[r], p.sm_scale * kLog2E);
      if (Layout::lane_column() == 0) metadata.rescale[tile_row(r)] = factor;
    }
    ptx::sync_named<kQkOnly, kWarpgroup>();  // every warp has read the last subtile
    AL_UNROLL
    for (int step = 0; step < MLAStage::kSteps; ++step) {
      ptx::stmatrix(stage.address(MLAStage::kLastSubtile) + SmemTileSw128::ldmatrix_offset(step),
                    to_operand<X>(scores, step));
    }
  }

  // Stores each row's lse, and in `normalize` the factor for its output.
  AL_DEVICE void finish(const Params& p, int item, float* normalize, float value_scale = 1) const {
    const CtaTile tile = MlaTiles<Policy>::read(p, item);
    const bool is_writer = Layout::lane_column() == 0;
    AL_UNROLL
    for (int r = 0; r < 2; ++r) {
      max_logits_[r].template finish<Layout>(p, tile, tile_row(r), is_writer);
      const float factor =
          tile.finish_row(p, tile_row(r), softmax_[r].finish(p.sm_scale, value_scale), is_writer)
              .factor;
      if (is_writer) normalize[tile_row(r)] = factor;
    }
  }

 private:
  Array<OnlineSoftmax<Layout>, 2> softmax_;
  Array<typename Keys::MaxLogit, 2> max_logits_;
  KeyTileCursor<Mask> cursor_;
};

// One PV warpgroup's half of a work item's output, in pieces of one wgmma's width.
template <class Policy, int kPieces>
class PvAccumulator {
 public:
  using X = typename Policy::Element;
  using Tiles = MlaTiles<Policy>;
  static constexpr int kColumns = kMLAMaxValue / 2, kPieceColumns = kColumns / kPieces;

  // Adds a stage's P V. The QK warpgroup has filled `normalize` by the item's last stage.
  AL_DEVICE void add(const AttentionCore& p, int half, const MLAStage& stage,
                     const StageMetadata& metadata, bool is_last, const float* normalize) {
    scale_rows(of_my_rows(metadata.rescale));
    const Descriptor probs = Descriptor::of(stage.address(MLAStage::kLastSubtile));
    const Descriptor values =
        Descriptor::of(stage.address(half * kColumns / SmemTileSw128::kColumns));
    pin();
    ptx::wgmma_begin();
    AL_UNROLL
    for (int step = 0; step < MLAStage::kSteps; ++step) {
      AL_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        const uint32_t piece = i * kPieceColumns / SmemTileSw128::kColumns * SmemTileSw128::kBytes;
        ptx::wgmma_by_rows(X{}, sums_[i], probs + step * 32,
                           values + (piece + step * 16 * SmemTileSw128::kRowBytes));
      }
    }
    ptx::wgmma_commit();
    Floats<2> factors{1, 1};
    if (is_last) {
      factors = of_my_rows(normalize);
      if (!Tiles::has_segments(p)) ptx::arrive_named<kNormalizeWasRead, 3 * kWarpgroup>();
    }
    ptx::wgmma_wait<0>();
    pin();
    if (is_last) scale_rows(factors);
  }

  // The QK warpgroup may not store another lse while a segment's is being folded.
  AL_DEVICE void finish(const auto& p, int half, int item) const {
    store(p, half, Tiles::read(p, item));
    Tiles::template fold<2 * kWarpgroup>(p, item,
                                         [] { ptx::sync_named<kPvOnly, 2 * kWarpgroup>(); });
    if (Tiles::has_segments(p)) ptx::arrive_named<kNormalizeWasRead, 3 * kWarpgroup>();
  }

 private:
  AL_DEVICE void store(const auto& p, int half, const CtaTile& tile) const {
    if (uniform(tile_row(0) >= tile.rows)) return;
    const Array<void*, 2> rows{tile.destination(p, tile_row(0)), tile.destination(p, tile_row(1))};
    AL_UNROLL
    for (int r = 0; r < 2; ++r) {
      Array<Floats<kPieceColumns / 4>, kPieces> pieces;
      AL_UNROLL
      for (int i = 0; i < kPieces; ++i) pieces[i] = sums_[i][r];
      store_row(static_cast<X*>(rows[r]), p.output.out.dtype, half * kColumns, p.output.width,
                bit_cast<Floats<kColumns / 4>>(pieces));
    }
  }

  // A row's four lanes trade pairs of values, so that each stores 16 bytes in one piece.
  static AL_DEVICE void store_row(X* row, DType dtype, int first, int width,
                                  const Floats<kColumns / 4>& values) {
    const auto runs = bit_cast<Array<Floats<8>, kColumns / 32>>(values);
    AL_UNROLL
    for (int i = 0; i < kColumns / 32; ++i) {
      Packed<X, 8> pairs = dtype == DType::kBF16 ? bit_cast<Packed<X, 8>>(narrow<bf16>(runs[i]))
                                                 : bit_cast<Packed<X, 8>>(narrow<fp16>(runs[i]));
      trade<1>(pairs.word[0], pairs.word[1]), trade<1>(pairs.word[2], pairs.word[3]);
      trade<2>(pairs.word[0], pairs.word[2]), trade<2>(pairs.word[1], pairs.word[3]);
      const int column = first + i * 32;
      if (row && column < width) aiter_like::store(row + column + lane_id() % 4 * 8, pairs);
    }
  }

  // One step of a transposition: the lower lane's `high` and the upper lane's `low` change places.
  template <int kMask>
  static AL_DEVICE void trade(uint32_t& low, uint32_t& high) {
    const bool is_upper = lane_id() & kMask;
    const uint32_t other = shuffle_xor<kMask>(is_upper ? low : high);
    low = is_upper ? other : low, high = is_upper ? high : other;
  }

  static AL_DEVICE Floats<2> of_my_rows(const float* all) {
    return {all[tile_row(0)], all[tile_row(1)]};
  }

  AL_DEVICE void scale_rows(Floats<2> by) {
    if (!ballot(by[0] != 1 || by[1] != 1)) [[likely]]
      return;
    AL_UNROLL
    for (int i = 0; i < kPieces; ++i) sums_[i] = {sums_[i][0] * by[0], sums_[i][1] * by[1]};
  }

  AL_DEVICE void pin() {
    AL_UNROLL
    for (int i = 0; i < kPieces; ++i) ptx::pin(sums_[i]);
  }

  Array<ptx::Accumulator<kPieceColumns>, kPieces> sums_{};
};

}  // namespace aiter_like
