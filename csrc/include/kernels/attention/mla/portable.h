// MLA on 16-row matrix instructions: mma.sync or MFMA, through the vendor's `WaveMatrix`.
//
// A block walks its keys 32 at a time. Each tile goes through registers, where it is dequantised,
// into shared memory, and the next is in flight while this one is used. The queries come first, in
// the same way, and then stay in registers.
//
// The waves form a kRowWaves x kColumnWaves grid, since no wave could hold 512 output columns. Each
// scores its 16 rows over a share of the columns; the shares are summed through shared memory; and
// each then accumulates its share of the output. With one row of waves this is bound by memory.
//
// With fp8 scores the tile stays fp8, and the scales are applied to scores and results.
#pragma once

#include "kernels/attention/common/accumulator.h"
#include "kernels/attention/common/fp8_scores.h"
#include "kernels/attention/common/profile.h"
#include "kernels/attention/mla/row_loader.h"
#include "kernels/attention/mla/tiles.h"
#include "matrix.h"

namespace aiter_like {

template <class Policy, int kColumnWaves, int kResidentBlocks,
          class Matrix = IfFp8Scores<Policy, WaveMatrixFp8, WaveMatrix<typename Policy::Element>>,
          class KeyMatrix = Matrix>
struct PortableMla {
  AL_USE_POLICY(Policy);
  using Scores = typename Matrix::Scores;
  using Key = typename KeyMatrix::Element;
  using Value = typename Matrix::Element;

  static constexpr bool kIsFp8 = kHasFp8Scores<Policy>;
  static constexpr int kRowWaves = tile_rows(Policy::kFeatures) / Matrix::kRows;
  static constexpr int kWaves = kRowWaves * kColumnWaves, kThreads = kWaves * kWaveSize;
  static constexpr int kMinBlocks = kResidentBlocks;
  static constexpr int kRows = kRowWaves * Matrix::kRows, kKeys = Matrix::kKeys;
  static constexpr MLATile kTile{kRows, kKeys, kResidentBlocks};

  static constexpr int kMaxWidth = kMLAMaxLatent + kMLAMaxRope;
  static constexpr int kPitch = kMaxWidth + KeyMatrix::kPadding,
                       kValuePitch = kMaxWidth + Matrix::kValuePadding;
  static constexpr int kSteps = ceil_div(kMaxWidth / KeyMatrix::kStep, kColumnWaves);
  static constexpr int kOutputs = kMLAMaxValue / Matrix::kOutputColumns / kColumnWaves;
  static constexpr int kLanesPerRow = kThreads / kKeys > 8 ? kThreads / kKeys : 8;
  static constexpr int kRowsPerPass = kThreads / kLanesPerRow, kPasses = kKeys / kRowsPerPass;
  static constexpr bool kIsTight = kPasses > 1;  // a lane holds two rows, and has no register spare
  static constexpr int kLatentSteps = kMLAMaxLatent / KeyMatrix::kStep / kColumnWaves;
  static constexpr int kQueryTiles = ceil_div(kRows, kKeys);

  struct Shared {
    alignas(16) Key tile[kKeys][kPitch];
    Packed<float, 4> scores[kWaves][sizeof(Scores) / 16][kWaveSize];
    alignas(16) uint8_t exists[kKeys];

    AL_DEVICE auto& values() const { return tile; }
  };

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<PortableMla>({p.schedule.shape.blocks()}, p, stream);
  }

  using Loader = RowLoader<Key, kLanesPerRow, kIsTight>;

  static AL_DEVICE int loaded_row(int pass) {
    return pass * kRowsPerPass + threadIdx.x / kLanesPerRow;
  }

  // Of a row in the tile.
  static AL_DEVICE int row_width(const Params& p) { return kIsFp8 ? kMaxWidth : p.row_width(); }
  static AL_DEVICE int first_column(const Params& p) {
    return kIsFp8 ? kMLAMaxLatent - p.sources[p.kCache].latent.width : 0;
  }

  static AL_DEVICE auto scales_of(const Params& p) {
    if constexpr (kIsFp8)
      return move_words(ProductScales::whole(p), uniform);
    else
      return move_words(DeferredScales::of(p), uniform);
  }

  // What one wave computes.
  struct Wave {
    IfFp8Scores<Policy, ProductScales, DeferredScales> scales;
    unsigned index = uniform(wave_id());
    Array<typename KeyMatrix::Query, kSteps> query;
    WaveAccumulator<Matrix, kOutputs> accumulator;
    Array<typename Keys::MaxLogit, Matrix::kLaneRows> max_logits;
    Array<typename Mask::Range, Matrix::kLaneRows> ranges;

    // Without registers to spare, they are read again.
    AL_DEVICE auto current_scales(const Params& p) const {
      return kIsTight && !kIsFp8 ? scales_of(p) : scales;
    }

    AL_DEVICE float score_scale(const Params& p) const {
      return kIsFp8 ? p.sm_scale * scales.score : p.sm_scale;
    }

    AL_DEVICE int first_row() const { return index / kColumnWaves % kRowWaves * Matrix::kRows; }
    AL_DEVICE int row(int r) const { return first_row() + Matrix::row(r); }
    AL_DEVICE int step_column(int i) const {
      return (i * kColumnWaves + index % kColumnWaves) * KeyMatrix::kStep;
    }
    AL_DEVICE int output_column(int i) const {
      return (i * kColumnWaves + index % kColumnWaves) * Matrix::kOutputColumns;
    }

    AL_DEVICE void take_queries(const Shared& shared, int width) {
      AL_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        if (step_column(i) >= width) break;
        query[i] = KeyMatrix::template load_query<kPitch>(
            &shared.tile[first_row() % kKeys][step_column(i)]);
      }
    }

    AL_DEVICE Scores add_steps(Scores share, const Shared& shared, int first, int width,
                               int first_column = 0) const {
      AL_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        if (i < first || step_column(i) < first_column) continue;
        if (step_column(i) >= width) break;
        KeyMatrix::template add_scores<kPitch>(share, query[i], &shared.tile[0][step_column(i)]);
      }
      return share;
    }

    AL_DEVICE Scores score_share(const Shared& shared, int width) const {
      // Reading ahead needs steps with no branch between.
      constexpr bool kReadsAhead = requires { KeyMatrix::kReadsAhead; };
      if (!kIsFp8 && (!kReadsAhead || width < kMLAMaxLatent))
        return add_steps({}, shared, 0, width);
      Scores share{};
      KeyMatrix::template add_many_scores<kPitch, kLatentSteps, kColumnWaves>(
          share, &query[0], &shared.tile[0][step_column(0)]);
      if constexpr (!kIsFp8) {
        return add_steps(share, shared, kLatentSteps, width);
      } else if (step_column(kLatentSteps) < width) {
        const Scores rope = add_steps({}, shared, kLatentSteps, width);
        AL_UNROLL
        for (int r = 0; r < Matrix::kLaneRows; ++r) share[r] = share[r] + rope[r] * scales.rope;
      }
      return share;
    }

    AL_DEVICE Scores score(const Params& p, Shared& shared) const {
      Scores share = score_share(shared, row_width(p));
      if constexpr (!kIsFp8) {
        if (p.defers_scales)
          current_scales(p).apply(share, [&] {
            share = add_steps(share, shared, 0, row_width(p), p.sources[0].latent.width);
          });
      }
      using Quads = Array<Floats<4>, sizeof(Scores) / 16>;
      Quads quads = bit_cast<Quads>(share);
      AL_UNROLL
      for (int q = 0; q < int(sizeof(Scores) / 16); ++q)
        shared.scores[index][q][lane_id()] = narrow<float>(quads[q]);
      sync_block();
      const auto* const row_of_waves = &shared.scores[index - index % kColumnWaves];
      AL_UNROLL
      for (int q = 0; q < int(sizeof(Scores) / 16); ++q) {
        quads[q] = widen(row_of_waves[0][q][lane_id()]);
        AL_UNROLL
        for (int w = 1; w < kColumnWaves; ++w)
          quads[q] = quads[q] + widen(row_of_waves[w][q][lane_id()]);
      }
      return bit_cast<Scores>(quads);
    }

    AL_DEVICE void take_ranges(const Params& p, const CtaTile& tile) {
      AL_UNROLL
      for (int r = 0; r < Matrix::kLaneRows; ++r) ranges[r] = Mask::range(p, tile, row(r));
    }

    AL_DEVICE void attend(const Params& p, auto& shared, int first_key) {
      Scores scores = score(p, shared);
      const uint32_t valid = ballot(shared.exists[lane_id() % kKeys]);
      Array<uint32_t, Matrix::kLaneRows> visible;
      AL_UNROLL
      for (int r = 0; r < Matrix::kLaneRows; ++r) {
        visible[r] = valid;
        if (ballot(!ranges[r].holds_all(first_key, kKeys))) [[unlikely]]
          visible[r] &= ranges[r].bits_from(first_key);
        if (ScoreMod::has_cap(p)) [[unlikely]]
          ScoreMod::template cap<Matrix::kLaneKeys>(scores[r], score_scale(p),
                                                    unhoisted(p.soft_cap));
      }
      const auto probs =
          accumulator.softmax_step(scores, visible, score_scale(p),
                                   [&](int r, const auto& masked) { max_logits[r].see(masked); });
      AL_UNROLL
      for (int i = 0; i < kOutputs; ++i) {
        if (output_column(i) >= p.output.width) break;
        Matrix::template add_values<kValuePitch>(
            accumulator.output[i], probs, &shared.values()[0][first_column(p) + output_column(i)]);
      }
    }

    // Values may go on into the rope part.
    template <int kCount>
    AL_DEVICE void scale_rope_values(const Params& p, int first, Floats<kCount>& values) const {
      const int latent_columns = p.sources[p.kCache].latent.width - first - Matrix::lane_column();
      AL_UNROLL
      for (int i = 0; i < kCount; ++i)
        values[i] *= Matrix::column(i / 8 * 8) < latent_columns ? 1 : scales.rope;
    }

    AL_DEVICE void finish(const Params& p, const CtaTile& tile) const {
      const bool is_writer = index % kColumnWaves == 0 && Matrix::lane_column() == 0;
      AL_UNROLL
      for (int r = 0; r < Matrix::kLaneRows; ++r) {
        max_logits[r].template finish<Matrix>(p, tile, row(r), is_writer);
        const auto [to, factor] = tile.finish_row(
            p, row(r), accumulator.softmax[r].finish(score_scale(p), current_scales(p).value),
            is_writer);
        AL_UNROLL
        for (int i = 0; i < kOutputs; ++i) {
          auto values = accumulator.output[i][r];
          if constexpr (kIsFp8) scale_rope_values(p, output_column(i), values);
          store_values<Matrix>(to, p.output.out.dtype, output_column(i), p.output.width, values,
                               factor);
        }
      }
    }
  };

  static AL_DEVICE void fold(const Params& p, int item) {
    MlaTiles<Policy>::template fold<kThreads>(p, item, [] { sync_block(); });
  }

  static AL_DEVICE void process(const Params& p, Shared& shared, const CtaTile& tile, int item) {
    const auto reread = [&] { return MlaTiles<Policy>::read(p, item); };
    const Keys keys(p, tile, tile.key_end);
    Array<typename Loader::Registers, kPasses> in_flight;
    Wave wave{scales_of(p)};
    wave.take_ranges(p, tile);
    Array<PendingIndex, kPasses> entries;

    // The query tiles stand before the first key. Each turn fetches `next` and uses the tile
    // before. The item is read again rather than held in registers, and the first turn is certain,
    // which saves one more.
    const int begin = uniform(tile.key_begin), end = uniform(tile.key_end);
    const int first = begin - kQueryTiles * kKeys;
    int source = Params::kQueries, source_in_flight;
    for (int next = first; next == first || next < end + kKeys; next += kKeys) {
      const Span loading;
      if (next > first) {
        sync_block();
        const Loader loader(p.sources[source_in_flight]);
        AL_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          const int row = loaded_row(pass);
          loader.commit(in_flight[pass], shared.tile[row], shared.exists[row]);
        }
      }
      if (next < end) {
        const int after = next + kKeys;
        source_in_flight = source;
        if (after >= begin) source = keys.source(p, after);
        const RowSource& from = p.sources[source_in_flight];
        AL_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          const int row = loaded_row(pass);
          const RowIndex index = next < begin
                                     ? query_index(p, reread(), next - first + row)
                                     : keys.place(p, next + row, entries[pass], source_in_flight);
          if (after >= begin) entries[pass] = keys.look_up(p, after + row, source);
          Loader(from).fetch(in_flight[pass], RowPointers::of(from, index), bool(index));
        }
      }
      if (next == first) continue;
      sync_block();
      loading.end(p.profiler, Profiler::kLoad, threadIdx.x == 0);

      const Span computing;
      // Joined by `else`, these make clang copy the queries out and back on every turn.
      if (next - kKeys - first == wave.first_row() / kKeys * kKeys)
        wave.take_queries(shared, row_width(p));
      if (next > begin) wave.attend(p, shared, next - kKeys);
      computing.end(p.profiler, Profiler::kCompute, threadIdx.x == 0);
    }
    wave.finish(p, reread());
    fold(p, item);
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    MlaTiles<Policy>::for_each(
        p, [&](const CtaTile& tile, int item) { process(p, shared, tile, item); });
  }
};

}  // namespace aiter_like
