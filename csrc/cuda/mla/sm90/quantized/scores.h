// S^T = K Q^T for a quantised cache, in the QK warpgroup. There is a class for each form. Its
// `of_stage` gives a tile's scores, and calls `meanwhile` when P V may take the tensor cores.
#pragma once

#include "mla/sm90/quantized/shared.h"

namespace aiter_like {

// P is 2^(score * factor). A row's sum is of P times `weights`, for each of a lane's two keys.
template <int kLaneRows>
struct TileScores {
  Array<Floats<kLaneRows>, 2> of_key;
  Floats<2> weights{1, 1};
};

// Calls `use(row, part)`, with eight neighbouring lanes on each of the queries' rows. Without
// `uniform`, their addresses would be held in registers for good.
template <int kRows>
AL_DEVICE void for_query_parts(auto use) {
  AL_NO_UNROLL
  for (int skipped = 0; skipped < kRows; skipped += kWarpgroup / 8)
    use(skipped + uniform(wave_id() % 4) * 4 + lane_id() / 8, lane_id() % 8);
}

template <class X, class Shared>
AL_DEVICE void copy_fp8_queries(const MLAParams& p, const CtaTile& tile, Shared& shared) {
  const RowSource& from = p.sources[p.kQueries];
  for_query_parts<Shared::kRows>([&](int row, int part) {
    const RowIndex at = query_index(p, tile, row);
    const auto copy = [&](int subtile, const RowField& field, int column) {
      ptx::copy_16_async(
          ptx::shared_address(shared.queries[subtile]) + SmemTileSw128::offset(row, part),
          field.data.at(max(at.outer, 0), at.inner) + column + part * 16, bool(at));
    };
    AL_UNROLL
    for (int i = 0; i < Shared::kRopeSubtile; ++i)
      copy(i, from.latent, i * SmemTileSw128::kRowBytes);
    if (Shared::kHasGroups && from.rope.is_quantized()) {  // for keys whose rope part is 16-bit
      const auto* const rope = from.rope.data.at<fp8>(max(at.outer, 0), at.inner);
      const auto codes = at ? load<8>(rope + part * 8) : Packed<fp8, 8>{};
      store(reinterpret_cast<X*>(shared.queries[Shared::kRopeSubtile] +
                                 SmemTileSw128::offset(row, part)),
            narrow<X>(from_e4m3(codes, DType::kE4M3)));
    } else if (part * 16 < from.rope.row_bytes) {
      copy(Shared::kRopeSubtile, from.rope, 0);
    }
  });
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

// Queries and keys are multiplied as they are. The rope part has its own scale and its own sums.
template <class Policy>
class SingleScaleScores {
 public:
  using Shared = QuantizedShared<Policy>;

  explicit AL_DEVICE SingleScaleScores(const MLAParams& p) : scales_(ProductScales::whole(p)) {
    scales_.score = fmaxf(scales_.score * p.sm_scale * kLog2E, 0x1p-140f);  // -inf * 0 is NaN
  }

  AL_DEVICE float factor() const { return scales_.score; }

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
    for (int k = 0; k < 2; ++k) scores.of_key[k] = latent[k] + rope[k] * scales_.rope;
    return scores;
  }

 private:
  ProductScales scales_;
};

// Values with group scales are in units of their key's own (GroupScales). So a score includes its
// key's unit, and its weight takes that out. Here each group's fp8 products are scaled in fp32.
template <class Policy>
class Fp8GroupScores {
 public:
  using Shared = QuantizedShared<Policy>;

  explicit AL_DEVICE Fp8GroupScores(const MLAParams& p)
      : latent_factor_(p.sm_scale * kLog2E * single_scale(p.sources[p.kQueries].latent)),
        rope_factor_(p.sources[p.kQueries].rope.is_quantized() ? latent_factor_
                                                               : p.sm_scale * kLog2E) {}

  static AL_DEVICE float factor() { return 1; }

  AL_DEVICE auto of_stage(const Shared& shared, int stage, auto meanwhile) const {
    const auto& scales = shared.scales[stage];
    const Descriptor keys = Descriptor::of(shared.stages[stage].address());
    ptx::Accumulator<Shared::kRows> sums;
    const auto multiply = [&](auto element, int first, int steps) {
      ptx::pin(sums);
      ptx::wgmma_begin();
      AL_UNROLL
      for (int i = first; i < first + steps; ++i)
        ptx::wgmma(element, sums, keys + MLAStage::step_offset(i), shared.query_step(i), i > first);
      ptx::wgmma_commit();
    };
    TileScores<Shared::kLaneRows> scores;
    const auto add = [&](Floats<2> factors) {
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
      AL_UNROLL
      for (int i = 0; i < 2 * Shared::kLaneRows; ++i) {
        float& score = scores.of_key[i % 2][i / 2];
        score = fmaf(sums[i % 2][i / 2], factors[i % 2], score);
      }
      ptx::pin(scores.of_key);
    };

    multiply(typename Policy::Element{}, 4 * Shared::kRopeSubtile, 4);
    Array<Packed<fp16, 8>, 2> factors;
    Floats<2> units;
    AL_UNROLL
    for (int k = 0; k < 2; ++k) {
      const int key = TransposedScores::lane_key() + TransposedScores::key(k);
      const auto [unit, log2] = scales.units[key];
      factors[k] = load<8>(scales.by_key[0][key]), units[k] = unit * latent_factor_;
      scores.of_key[k] = filled<Shared::kLaneRows>(log2), scores.weights[k] = fast_reciprocal(unit);
    }
    add({rope_factor_, rope_factor_});
    AL_UNROLL
    for (int group = 0; group < scales.kGroups; ++group) {
      multiply(fp8{}, 2 * group, 2);
      if (group + 1 == scales.kGroups) meanwhile();
      add(Floats<2>{widen(factors[0])[group], widen(factors[1])[group]} * units);
    }
    return scores;
  }

 private:
  float latent_factor_, rope_factor_;
};

// The same for other queries: the keys are widened to fp16 in registers, in their units.
template <class Policy>
class WidenedScores {
 public:
  using X = typename Policy::Element;
  using Shared = QuantizedShared<Policy>;
  static constexpr bool kIsFp4 = Shared::kIsFp4;

  explicit AL_DEVICE WidenedScores(const MLAParams& p)
      : latent_factor_(deferred_scale(p.sources[p.kQueries].latent) *
                       fast_reciprocal(deferred_scale(p.sources[p.kQueries].rope))) {}

  static AL_DEVICE float factor() { return 1; }

  // A lane takes runs of 16 columns, and stores them in the order in which ldmatrix deals out those
  // of the keys.
  static AL_DEVICE void load_queries(const MLAParams& p, const CtaTile& tile, Shared& shared) {
    const RowSource& from = p.sources[p.kQueries];
    const float factor = p.sm_scale * kLog2E * deferred_scale(from.rope);
    constexpr bool kMovesRows = std::is_same_v<X, bf16>;
    if (const int row = threadIdx.x % kWarpgroup; !kMovesRows && row < Shared::kRows)
      shared.row_factors[row] = factor;
    for_query_parts<Shared::kRows>([&](int row, int part) {
      QueryPart mine{};
      if (const RowIndex at = query_index(p, tile, row)) mine.read(from, at, part);
      const auto chunk = [&](int subtile, int i) {
        return reinterpret_cast<X*>(shared.queries[subtile] + SmemTileSw128::offset(row, i));
      };
      const float undo = mine.to_fp16();
      if (kMovesRows && part == 0) shared.row_factors[row] = undo * factor;
      store(chunk(Shared::kRopeSubtile, part), mine.rope);
      AL_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        const int subtile = run * 2 + part / 4;
        AL_UNROLL
        for (int i = 0; i < 2 << kIsFp4; ++i) {
          const uint32_t* const pairs = mine.latent[run].word + (i >> kIsFp4);
          if constexpr (kIsFp4) {  // columns i and i + 4 of each 8
            const uint32_t halves = i % 2 ? 0x7632 : 0x5410;
            store(chunk(subtile, (part & 2) * 2 + i) + part % 2 * 4,
                  Packed<X, 4>{ptx::permute(pairs[0], pairs[2], halves),
                               ptx::permute(pairs[4], pairs[6], halves)});
          } else {
            store(chunk(subtile, part % 4 * 2 + i),
                  Packed<X, 8>{pairs[0], pairs[2], pairs[4], pairs[6]});
          }
        }
      }
    });
  }

  AL_DEVICE auto of_stage(const Shared& shared, int stage, auto meanwhile) const {
    const auto& scales = shared.scales[stage];
    const uint32_t keys = shared.stages[stage].address();
    const int key = TransposedScores::lane_key();
    Array<Packed<fp16, 8>, 2> factors;
    ptx::Accumulator<Shared::kRows> sums;
    multiply_widened<Shared::Stage::kLatentSubtiles * 4, 1 + kIsFp4, Shared::kGroup, 2>(
        [&](int i) {
          return ptx::ldmatrix(keys + i / 4 * SmemTileSw128::kBytes +
                               SmemTileSw128::ldmatrix_offset(i % 4));
        },
        [&](int part, const Operand& quantized) {
          const int group = part * 32 / scales.kColumns;
          if (part * 32 % (8 * scales.kColumns) == 0) {
            factors = {load<8>(scales.by_key[group / 8][key]),
                       load<8>(scales.by_key[group / 8][key + 8])};
          }
          Array<Operand, 2> operands;
          AL_UNROLL
          for (int j = 0; j < 8; ++j) {
            const int k = j % 2, half = j / 2 % 2, step = j / 4;
            const uint32_t pair =
                kIsFp4 ? shift_e2m1_into_fp16(quantized[part % 2 * 2 + k])[2 * step + half]
                       : ptx::cvt_f16x2_e4m3x2(quantized[2 * step + k])[half];
            operands[step][j % 4] =
                ptx::mul_f16x2(pair, ptx::repeat_half(factors[k].word[group / 2 % 4], group % 2));
          }
          return operands;
        },
        [&](int part, int step, const Operand& operand) {
          ptx::wgmma(fp16{}, sums, operand, shared.query_step(2 * part + step), part + step > 0);
        });
    const Array<typename Shared::Scales::Unit, 2> units{scales.units[key], scales.units[key + 8]};
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    AL_UNROLL
    for (int k = 0; k < 2; ++k) sums[k] = sums[k] * (units[k].value * latent_factor_);
    ptx::pin(sums);
    ptx::wgmma_begin();
    AL_UNROLL
    for (int i = 0; i < 4; ++i) {
      ptx::wgmma(X{}, sums, Descriptor::of(keys) + (sizeof shared.stages[0].latent + i * 32),
                 shared.query_step(4 * Shared::kRopeSubtile + i));
    }
    ptx::wgmma_commit();
    meanwhile();
    const auto row_factors = shared.row_factors.of_my_rows();
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    TileScores<Shared::kLaneRows> scores;
    AL_UNROLL
    for (int k = 0; k < 2; ++k) {
      scores.weights[k] = fast_reciprocal(units[k].value);
      AL_UNROLL
      for (int i = 0; i < Shared::kLaneRows; ++i)
        scores.of_key[k][i] = fmaf(sums[k][i], row_factors[i], units[k].log2);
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
      const auto read_all = [&](auto read) {
        AL_UNROLL
        for (int i = 0; i < count; ++i) runs[i] = read((i * 8 + part) * kRun);
      };
      const char* const row = field.data.at(at.outer, at.inner);
      if (!field.scales)
        return read_all([&](int i) { return load<kRun>(reinterpret_cast<const X*>(row) + i); });
      const char* const scales = field.scales.at(at.outer, at.inner, 0);
      const auto* const bytes = reinterpret_cast<const fp8*>(row);
      if constexpr (kIsFp4 && kRun == 16) {
        if (field.is_fp4()) {
          return read_all([&](int i) {
            return dequantize_e2m1<X>(field, load<8>(bytes + i / 2),
                                      load_scale_bits(field, scales, i));
          });
        }
      }
      read_all([&](int i) {
        const float scale = scale_value(field, load_scale_bits(field, scales, i));
        return narrow<X>(from_e4m3(load<kRun>(bytes + i), DType::kE4M3) * scale);
      });
    }

    // Moves the row into fp16's range, and returns the factor that restores its values. `latent` is
    // then fp16. `rope` moves with it, but has the range of bf16.
    AL_DEVICE float to_fp16() {
      if constexpr (std::is_same_v<X, fp16>) return 1;
      uint32_t top = 0;
      AL_UNROLL
      for (int i = 0; i < kRuns * 8; ++i) top = ptx::max_abs_bf16x2(top, latent[i / 8].word[i % 8]);
      Fp16Range range;
      range.see(top);
      range.top = fmaxf(range.top, max_abs(widen(rope)) * 0x1p-60f);
      range.top = fmaxf(range.top, shuffle_xor<4>(range.top));
      const float undo = range.settle();
      const uint32_t factor = pack_pair(bf16{}, range.factor, range.factor);
      AL_UNROLL
      for (int i = 0; i < kRuns * 8; ++i) {
        uint32_t& pair = latent[i / 8].word[i % 8];
        pair = narrow<fp16>(unpack_pair(bf16{}, ptx::mul_bf16x2(pair, factor))).word[0];
      }
      for (uint32_t& pair : rope.word) pair = ptx::mul_bf16x2(pair, factor);
      return undo;
    }
  };

  float latent_factor_;  // relative to the rope part
};

}  // namespace aiter_like
