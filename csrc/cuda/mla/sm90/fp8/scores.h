// S^T = K Q^T for the fp8 MLA kernel, in the block's first warpgroup. There is a class for each
// kind of scale. It loads an item's queries, and then gives each tile's scores, as base-2
// logarithms.
#pragma once

#include "mla/sm90/fp8/shared.h"

namespace aiter_like {

constexpr int kQkBarrier = 1;

AL_DEVICE void sync_qk_warpgroup() { ptx::sync_named<kQkBarrier, kWarpgroup>(); }

AL_DEVICE float single_scale(const RowField& field) {
  return *reinterpret_cast<const float*>(field.scales.data);
}

// A tile's P is 2^score times `weights`, for each of a lane's two keys.
template <int kLaneRows>
struct TileScores {
  Array<Floats<kLaneRows>, 2> of_key;
  Floats<2> weights{1, 1};
};

// Queries and keys are multiplied as they are. The rope part has its own scale and its own sums.
template <class Policy>
class SingleScaleScores {
 public:
  using Shared = Fp8Shared<Policy>;

  explicit AL_DEVICE SingleScaleScores(const MLAParams& p) {
    const float factor = p.sm_scale * kLog2E * single_scale(p.sources[p.kQueries].latent);
    latent_factor_ = factor * single_scale(p.sources[p.kCache].latent);
    rope_factor_ = factor * single_scale(p.sources[p.kCache].rope);
  }

  // Eight neighbouring lanes copy a row.
  static AL_DEVICE void load_queries(const MLAParams& p, const CtaTile& tile, Shared& shared) {
    const RowSource& from = p.sources[p.kQueries];
    const int part = lane_id() % 8;
    AL_NO_UNROLL
    for (int row = threadIdx.x / 8; row < Shared::kRows; row += kWarpgroup / 8) {
      const RowIndex at = query_index(p, tile, row);
      const auto copy = [&](int subtile, const RowField& field, int column) {
        ptx::copy_16_async(
            ptx::shared_address(shared.queries[subtile]) + SmemTileSw128::offset(row, part),
            field.data.at(max(at.outer, 0), at.inner) + column + part * 16, bool(at));
      };
      AL_UNROLL
      for (int i = 0; i < Shared::kRopeSubtile; ++i)
        copy(i, from.latent, i * SmemTileSw128::kRowBytes);
      if (part < kMLAMaxRope / 16) copy(Shared::kRopeSubtile, from.rope, 0);
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  // Calls `meanwhile` once the last product is under way.
  AL_DEVICE auto of_stage(const Shared& shared, int stage, auto meanwhile) const {
    const Descriptor keys = Descriptor::of(shared.stages[stage].address());
    constexpr int kLatentSteps = kMLAMaxLatent / 32, kSteps = kLatentSteps + kMLAMaxRope / 32;
    ptx::Accumulator<Shared::kRows> latent, rope;
    ptx::wgmma_begin();
    AL_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      ptx::wgmma(fp8{}, i < kLatentSteps ? latent : rope, keys + MLAStage::step_offset(i),
                 shared.query_step(i), i % kLatentSteps > 0);
    }
    ptx::wgmma_commit();
    meanwhile();
    ptx::wgmma_wait<0>();
    ptx::pin(latent), ptx::pin(rope);
    TileScores<Shared::kLaneRows> scores;
    AL_UNROLL
    for (int k = 0; k < 2; ++k)
      scores.of_key[k] = latent[k] * latent_factor_ + rope[k] * rope_factor_;
    return scores;
  }

 private:
  float latent_factor_, rope_factor_;
};

// The keys are widened to fp16 in registers, and are then in units of their own (GroupScales). So
// are the values, which is why a score includes its key's unit, and its weight takes that out.
template <class Policy>
class GroupScaleScores {
 public:
  using X = typename Policy::Element;
  using Shared = Fp8Shared<Policy>;

  explicit AL_DEVICE GroupScaleScores(const MLAParams& p) : factor_(p.sm_scale * kLog2E) {}

  // Eight neighbouring lanes take a row, in runs of 16 columns.
  AL_DEVICE void load_queries(const MLAParams& p, const CtaTile& tile, Shared& shared) const {
    const int part = lane_id() % 8, first_row = threadIdx.x / 8;
    AL_NO_UNROLL
    for (int skipped = 0; skipped < Shared::kRows; skipped += kWarpgroup / 8) {
      const int row = first_row + skipped;
      QueryPart mine{};
      if (const RowIndex at = query_index(p, tile, row)) mine.read(p.sources[p.kQueries], at, part);
      const auto put = [&](int subtile, int chunk, const Packed<X, 8>& values) {
        store(reinterpret_cast<X*>(shared.queries[subtile] + skipped * SmemTileSw128::kRowBytes +
                                   SmemTileSw128::offset(first_row, chunk)),
              values);
      };
      put(Shared::kRopeSubtile, part, mine.rope);
      const float undo = mine.to_fp16();
      if (part == 0) shared.query_factors[row] = undo * factor_;
      // The columns go in the order in which ldmatrix deals out those of fp8 keys.
      AL_UNROLL
      for (int i = 0; i < 2 * kRuns; ++i) {
        const uint32_t* const pairs = mine.latent[i / 2].word + i % 2;
        put(i / 2 * 2 + part / 4, part % 4 * 2 + i % 2, {pairs[0], pairs[2], pairs[4], pairs[6]});
      }
    }
  }

  AL_DEVICE auto of_stage(const Shared& shared, int stage, auto meanwhile) const {
    const GroupScales& scales = shared.scales[stage];
    const uint32_t keys = shared.stages[stage].address();
    const int key = TransposedScores::lane_key();
    const Array<Packed<fp16, 8>, 2> factors{load<8>(scales.by_key[key]),
                                            load<8>(scales.by_key[key + 8])};
    ptx::Accumulator<Shared::kRows> latent, rope;
    multiply_widened<kMLAMaxLatent / 32, true>(
        [&](int i) {
          return ptx::ldmatrix(keys + i / 4 * SmemTileSw128::kBytes +
                               SmemTileSw128::ldmatrix_offset(i % 4));
        },
        [&](int i, const Operand& quantized) {
          Array<Operand, 2> operands;
          AL_UNROLL
          for (int j = 0; j < 4; ++j) {
            const uint32_t factor = ptx::repeat_half(factors[j % 2].word[i / 4], i / 2 % 2);
            const Array<uint32_t, 2> pairs = ptx::cvt_f16x2_e4m3x2(quantized[j]);
            operands[j / 2][j % 2] = ptx::mul_f16x2(pairs[0], factor);
            operands[j / 2][j % 2 + 2] = ptx::mul_f16x2(pairs[1], factor);
          }
          return operands;
        },
        [&](int i, int step, const Operand& operand) {
          ptx::wgmma(fp16{}, latent, operand, shared.query_step(2 * i + step), i + step > 0);
        });
    ptx::wgmma_wait<1>();
    ptx::wgmma_begin();
    AL_UNROLL
    for (int i = 0; i < 4; ++i) {
      ptx::wgmma(X{}, rope, Descriptor::of(keys) + (offsetof(Fp8Stage, rope) + i * 32),
                 shared.query_step(4 * Shared::kRopeSubtile + i), i > 0);
    }
    ptx::wgmma_commit();
    meanwhile();
    const Array<GroupScales::Unit, 2> units{scales.units[key], scales.units[key + 8]};
    ptx::wgmma_wait<0>();
    ptx::pin(latent), ptx::pin(rope);
    const auto row_factors = shared.query_factors.of_my_rows();
    TileScores<Shared::kLaneRows> scores;
    AL_UNROLL
    for (int k = 0; k < 2; ++k) {
      scores.weights[k] = fast_reciprocal(units[k].value);
      AL_UNROLL
      for (int i = 0; i < Shared::kLaneRows; ++i) {
        scores.of_key[k][i] = fmaf(latent[k][i] * row_factors[i], units[k].value,
                                   fmaf(rope[k][i], factor_, units[k].log2));
      }
    }
    return scores;
  }

 private:
  static constexpr int kRuns = kMLAMaxLatent / (8 * 16);

  struct QueryPart {
    Array<Packed<X, 16>, kRuns> latent;
    Packed<X, 8> rope;

    AL_DEVICE void read(const RowSource& from, RowIndex at, int part) {
      read_field(from.rope, at, part, &rope, 1);
      read_field(from.latent, at, part, latent.item, kRuns);
    }

    template <int kRun>
    static AL_DEVICE void read_field(const RowField& field, RowIndex at, int part,
                                     Packed<X, kRun>* runs, int count) {
      const char* const row = field.data.at(at.outer, at.inner);
      if (!is_fp8(field.data.dtype)) {
        AL_UNROLL
        for (int i = 0; i < count; ++i)
          runs[i] = load<kRun>(reinterpret_cast<const X*>(row) + (i * 8 + part) * kRun);
        return;
      }
      AL_UNROLL
      for (int i = 0; i < count; ++i) {
        const int column = (i * 8 + part) * kRun;
        const auto quantized = load<kRun>(reinterpret_cast<const fp8*>(row) + column);
        const uint32_t bits =
            load_scale_bits(field, field.scales.at(at.outer, at.inner, 0), column);
        runs[i] = narrow<X>(from_e4m3(quantized, DType::kE4M3) * scale_value(field, bits));
      }
    }

    // Leaves fp16 in `latent`, and returns the factor that restores its values.
    AL_DEVICE float to_fp16() {
      if constexpr (std::is_same_v<X, fp16>) return 1;
      uint32_t top = 0;  // without signs. As floats, the values would all stay in registers
      AL_UNROLL
      for (int i = 0; i < kRuns * 8; ++i)
        top = max(top, max(latent[i / 8].word[i % 8] << 1, latent[i / 8].word[i % 8] << 17));
      Fp16Range range;
      range.see(max(top, shuffle_xor<4>(top)) >> 17);
      const float undo = range.settle();
      AL_UNROLL
      for (int i = 0; i < kRuns * 8; ++i)
        latent[i / 8].word[i % 8] = range.convert(latent[i / 8].word[i % 8]);
      return undo;
    }
  };

  float factor_;
};

}  // namespace aiter_like
