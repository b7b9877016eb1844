// GQA on a wave's matrix instructions: mma.sync or MFMA, through the vendor's `Matrix`.
//
// A block walks its keys 32 at a time, through a ring of stages that the vendor's `Copies` keeps
// filled. The queries come first, through the same stages, and then stay in registers. Each wave
// owns 16 or 32 rows. With one wave it decodes, which is bound by memory. With more it is the
// portable prefill, which is bound by reading shared memory, or on AMD by arithmetic.
//
// A 16-bit `Matrix` has fp8 and e2m1 rows widened in their stage, once for all the waves. An fp8
// one takes them as they are. Q K may have a `KeyMatrix` of its own.
//
// Heads of 512 fit neither a wave's registers nor, with their values, a stage. So several waves
// share each row, with a slice of its columns each, and keys and values take turns in the stages.
// The waves add up their parts of the scores between those two turns.
#pragma once

#include "kernels/attention/common/accumulator.h"
#include "kernels/attention/common/fp8_scores.h"
#include "kernels/attention/common/segments.h"
#include "kernels/attention/common/tile_scheduler.h"
#include "kernels/attention/gqa/rope.h"
#include "kernels/attention/gqa/row_copies.h"
#include "matrix.h"

namespace aiter_like {

// The options of an Fp8Row. Rotated keys are no longer fp8.
constexpr Features kFp8GqaOptions =
    kAnyGqaOption & ~(kAnyGqaFormat | kAnyGroupScales | kUnrotatedRows);

template <class Policy, int kWaves, int kTileRows = kPrefillRows,
          class WaveMma = IfFp8Scores<Policy, WaveMatrixFp8, WaveMatrix<typename Policy::Element>>,
          class KeyMatrix = WaveMma>
struct PortableGqa {
  AL_USE_POLICY(Policy);
  using Matrix = WaveMma;
  using Key = typename KeyMatrix::Element;
  using Value = typename Matrix::Element;

  static constexpr int kKeyDim = AL_KEY_DIM, kValueDim = AL_VALUE_DIM;
  static constexpr bool kIsDecode = kWaves == 1, kIsSliced = kKeyDim > 256;
  static constexpr int kSlices = !kIsSliced ? 1 : kWaves == 4 ? 2 : 4;  // as registers allow
  static constexpr int kAhead = 1;                                      // tiles in flight
  static constexpr int kThreads = (kIsDecode ? kSlices : kWaves) * kWaveSize;
  static constexpr int kRows = kThreads / kWaveSize / kSlices * Matrix::kRows,
                       kKeys = Matrix::kKeys;
  static constexpr int kSubtiles = kIsDecode ? 1 : kTileRows / kRows;  // of a tile, taken in turn
  static constexpr int kQueryTiles = ceil_div(kRows, kKeys), kStages = stages_for(kAhead);
  static constexpr int kSteps = kKeyDim / kSlices / KeyMatrix::kStep;
  static constexpr int kOutputs = ceil_div(kValueDim / kSlices, Matrix::kOutputColumns);
  static constexpr int kKeyPitch = kKeyDim + KeyMatrix::kPadding;
  static constexpr int kValuePitch = kValueDim + Matrix::kValuePadding;

  using Threads = ThreadGroup<kThreads == kWaveSize>;
  using Accumulator = WaveAccumulator<Matrix, kOutputs>;

  // Steps of the queries that wait in shared memory, where a lane would run out of registers.
  // An A100 has the fewest to spare, since it decodes fp8 in software, but has the memory for more.
  static constexpr bool kIsTight = !kIsSliced && sizeof(Accumulator::output) > 256;
  static constexpr bool kIsTightest =
      kIsTight && kNativeE4M3 == DType::kOther && kMaxSharedBytes > 128 * 1024;
  static constexpr int kSharedSteps = kIsTightest ? 7 : kIsTight ? 3 : 0;
  static constexpr int kHeldSteps = kSteps - kSharedSteps;
  struct alignas(16) Query {
    typename KeyMatrix::Query words;
  };

  // A product may read past a short value's row, into columns that are never stored.
  struct KeysAndValues {
    alignas(16) Value values[kKeys][kValuePitch];
    alignas(16) Key keys[kKeys][kKeyPitch];
  };

  union KeysOrValues {
    alignas(16) Value values[kKeys][kValuePitch];
    alignas(16) Key keys[kKeys][kKeyPitch];
  };

  using Stage = std::conditional_t<kIsSliced, KeysOrValues, KeysAndValues>;
  static constexpr int kScoreRuns = sizeof(typename Matrix::Scores) / 16;
  using ScoreRuns = Array<Packed<float, 4>, kScoreRuns>;

  struct Shared {
    Stage stages[kStages];
    Query shared_steps[kSharedSteps ? kSharedSteps * kThreads : 1];
    Packed<float, 4> slice_scores[kIsSliced ? kScoreRuns * kThreads : 1];
    RowRotator<X, kKeyDim> rotator;
    CtaTile tile;
    int next_item;
  };

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<PortableGqa>({p.schedule.shape.blocks()}, p, stream);
  }

  template <class T, int kDim, int kPitch>
  using Loader = RowCopies<Policy, T, kDim, kPitch, kThreads, kIsDecode, kIsTightest ? 2 : 4>;

  // What a stage holds: what lies `at` a point of the item's range, or if that is negative queries
  // from the end.
  struct Contents {
    static constexpr int kNothing = INT32_MAX;
    int at = kNothing;
    int run = 0;  // its first key, plus 1 if it is partial
    uint32_t valid = 0;
    bool is_second_turn = false;

    AL_DEVICE bool has_run() const { return at >= 0 && at != kNothing; }
    AL_DEVICE bool has_keys() const { return !kIsSliced || !is_second_turn; }  // or queries
    AL_DEVICE bool has_values() const { return kIsSliced ? is_second_turn : has_run(); }
    AL_DEVICE int first_key() const { return run & ~1; }
    AL_DEVICE int first_row() const { return at + kQueryTiles * kKeys; }

    AL_DEVICE Contents next(const Params& p, const CtaTile& tile) const {
      if (kIsSliced && has_run() && !is_second_turn) return {at, run, 0, true};
      if (at + kKeys < 0) return {at + kKeys};
      const int after = uniform(max(at + kKeys, tile.key_begin));
      if (after >= uniform(tile.key_end)) return {};
      if (!Mask::has_list(p)) return {after, after};
      const KeyRun listed = Mask::run(p, tile, after);
      return {after, uniform(listed.first + listed.is_partial)};
    }
  };

  // What one wave computes.
  struct Wave {
    Query* shared_steps;
    Array<Query, kHeldSteps> held;
    Accumulator accumulator;
    Array<typename Mask::Range, Matrix::kLaneRows> ranges{};

    static AL_DEVICE int slice() { return wave_id() % kSlices; }
    static AL_DEVICE int first_row() { return kIsDecode ? 0 : wave_id() / kSlices * Matrix::kRows; }
    static AL_DEVICE int row(int r) { return first_row() + Matrix::row(r); }
    static AL_DEVICE int key_column(int step) {
      return (slice() * kSteps + step) * KeyMatrix::kStep;
    }
    static AL_DEVICE int value_column(int i) {
      return (slice() * kOutputs + i) * Matrix::kOutputColumns;
    }

    AL_DEVICE auto& query(int step) {
      return (step < kHeldSteps ? held[step] : shared_steps[(step - kHeldSteps) * kThreads]).words;
    }

    AL_DEVICE void take_queries(const Params& p, const CtaTile& tile, const Stage& stage) {
      AL_UNROLL
      for (int r = 0; r < Matrix::kLaneRows; ++r) {
        ranges[r] = row(r) < tile.rows ? Mask::range(p, tile, row(r)) : typename Mask::Range{};
      }
      AL_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        query(i) = KeyMatrix::template load_query<kKeyPitch>(
            &stage.keys[first_row() % kKeys][key_column(i)]);
      }
    }

    static AL_DEVICE void share(const typename Matrix::Scores& scores, Shared& shared) {
      AL_UNROLL
      for (int i = 0; i < kScoreRuns; ++i)
        shared.slice_scores[i * kThreads + threadIdx.x] = bit_cast<ScoreRuns>(scores)[i];
    }

    static AL_DEVICE auto sum_of_slices(const Shared& shared) {
      Array<Floats<4>, kScoreRuns> sums{};
      AL_UNROLL
      for (int i = 0; i < kScoreRuns * kSlices; ++i) {
        const int thread = threadIdx.x + (i % kSlices - slice()) * kWaveSize;
        sums[i / kSlices] =
            sums[i / kSlices] + widen(shared.slice_scores[i / kSlices * kThreads + thread]);
      }
      return bit_cast<typename Matrix::Scores>(sums);
    }

    AL_DEVICE void attend(const Params& p, Shared& shared, const CtaTile& tile, float scale,
                          const Stage& stage, Contents now) {
      const int first_key = now.first_key();
      Array<uint32_t, Matrix::kLaneRows> visible;
      AL_UNROLL
      for (int r = 0; r < Matrix::kLaneRows; ++r) {
        visible[r] = now.valid & ranges[r].bits_from(first_key);
      }
      if (!ballot(visible[0] | visible[Matrix::kLaneRows - 1])) return;
      if (Mask::has_bits(p) && now.has_values() && (now.run & 1 || Mask::has_tree(p, tile)))
          [[unlikely]] {
        AL_UNROLL
        for (int r = 0; r < Matrix::kLaneRows; ++r)
          visible[r] &= Mask::bits(p, tile, row(r), now.at, first_key);
        wait_for_loads();
      }

      typename Matrix::Scores scores{};
      if (now.has_keys()) {
        AL_UNROLL
        for (int i = 0; i < kSteps; ++i)
          KeyMatrix::template add_scores<kKeyPitch>(scores, query(i),
                                                    &stage.keys[0][key_column(i)]);
        if (Format::has_row_scales(p)) [[unlikely]] {
          AL_UNROLL
          for (int i = 0; i < Matrix::kLaneKeys; ++i) {
            const float factor = Loader<Key, kKeyDim, kKeyPitch>::row_scale(
                stage.keys[Matrix::lane_key() + Matrix::key(i)]);
            AL_UNROLL
            for (int r = 0; r < Matrix::kLaneRows; ++r) scores[r][i] *= factor;
          }
        }
        if constexpr (kIsSliced) return share(scores, shared);
      } else {
        scores = sum_of_slices(shared);
      }
      if (ScoreMod::is_active(p)) {
        AL_UNROLL
        for (int r = 0; r < Matrix::kLaneRows; ++r)
          ScoreMod::template apply<Matrix>(p, tile, row(r), first_key, scale, scores[r]);
      }
      const auto probs = accumulator.softmax_step(scores, visible, scale);
      AL_UNROLL
      for (int i = 0; i < kOutputs; ++i) {
        Matrix::template add_values<kValuePitch>(accumulator.output[i], probs,
                                                 &stage.values[0][value_column(i)]);
      }
    }

    AL_DEVICE void finish(const Params& p, const CtaTile& tile) const {
      constexpr bool kIsNarrow = Format::kIsNarrow;
      const bool folds = (Policy::kFeatures & kInvariant) && must_fold(p, tile);
      const int width = kIsNarrow ? p.output.width : kValueDim;
      FoldState state(p, threadIdx.x, kThreads);
      AL_UNROLL
      for (int r = 0; r < Matrix::kLaneRows; ++r) {
        const SoftmaxResult own =
            accumulator.softmax[r].finish(p.score_scale.of(tile), p.value_scale.of(tile));
        AL_UNROLL
        for (int i = 0; i < kOutputs; ++i) {
          auto values = accumulator.output[i][r];
          const SoftmaxResult result =
              folds ? fold_segment<X>(p, tile, row(r), state, values, own) : own;
          if (folds && tile.is_continued) continue;
          const int first = value_column(i);
          const auto [to, factor] =
              tile.finish_row(p, row(r), result, first + Matrix::lane_column() == 0);
          Format::has_fp8_output(p, tile)
              ? store_fp8_values<Matrix, kIsNarrow>(p.output, to, first, width, values, factor)
              : store_values<Matrix, kIsNarrow>(to, kDTypeOf<X>, first, width, values, factor);
        }
      }
    }
  };

  static AL_DEVICE void rotate(const Params& p, Shared& shared, const CtaTile& tile, Stage& stage,
                               Contents now) {
    const bool has_offset = p.rope.k_offsets && tile.request >= 0;
    const int64_t offset = has_offset ? p.rope.k_offsets[tile.request] : 0;
    const int rows = now.has_run() ? kKeys : min(tile.rows - now.first_row(), kKeys);
    shared.rotator.template rotate<Threads>(stage.keys, rows, p.key_dim, [&](int row) {
      if (now.has_run()) return offset + now.first_key() + row;
      row += now.first_row();
      return p.rope.q_positions ? p.rope.q_positions[tile.first_token + tile.query(p, row).token]
                                : offset + tile.position(p, row);
    });
    wait_for_loads();
    Threads::sync();
  }

  static AL_DEVICE Wave process(const Params& p, Shared& shared, const CtaTile& tile) {
    const bool has_scales = Format::is_nvfp4(p) || Format::has_row_scales(p);
    const bool has_bytes = Format::is_fp8(p.k.dtype) || has_scales;
    const bool has_fp8_queries = kHasFp8Scores<Policy> || Format::has_fp8_queries(p);
    const float scale = p.score_scale.of(tile);
    const Keys source(p, tile, tile.keys);
    const int my_row = lane_id() % kKeys;
    Contents next{-kQueryTiles * kKeys};
    PendingIndex entry;  // of this lane's key in the next tile
    Loader<Key, kKeyDim, kKeyPitch> keys{};
    Loader<Value, kValueDim, kValuePitch> values{};
    Array<Contents, kAhead> coming;
    Wave wave{shared.shared_steps + Threads::index()};

    // Each turn starts filling one stage, and uses the one that was started kAhead turns before.
    for (int turn = 0; turn < kAhead || coming[0].at != Contents::kNothing; ++turn) {
      Stage& filling = shared.stages[(turn + kAhead) % kStages];
      Stage& stage = shared.stages[turn % kStages];
      const Contents now = coming[0];
      Contents started = next;
      Threads::sync();
      wait_for_loads();
      if (now.has_keys()) keys.land(stage.keys, has_scales && now.has_run());
      if (!kIsSliced || now.has_values()) values.land(stage.values, has_scales);
      if (started.at != Contents::kNothing) {
        const bool has_run = started.has_run();
        const RowIndex place =
            has_run ? Keys::place(p, started.first_key() + my_row, entry) : RowIndex{};
        started.valid = ballot(bool(place));
        const char* const key = has_run ? place.in(p.k, tile.kv_head())
                                        : tile.query_address(p, started.first_row() + my_row);
        const char* const value = place.in(p.v, tile.kv_head());
        // Behind the copies, the page table's entry would arrive only after them.
        next = started.next(p, tile);
        if (next.has_run() && next.has_keys()) entry = source.look_up(p, next.first_key() + my_row);
        const bool is_nvfp4 = has_run && Format::is_nvfp4(p),
                   are_bytes = has_run ? has_bytes : has_fp8_queries;
        if (has_scales && has_run) [[unlikely]] {
          if (started.has_keys())
            keys.start_scales(filling.keys, place.in(p.k_scales, tile.kv_head()), p.key_dim,
                              is_nvfp4);
          if (started.has_values())
            values.start_scales(filling.values, place.in(p.v_scales, tile.kv_head()),
                                p.output.width, is_nvfp4);
        }
        const int log2_chunk = 3 + are_bytes + is_nvfp4;  // in columns
        const bool is_aligned = !has_run || !Format::has_row_scales(p);
        if (started.has_keys())
          keys.start(filling.keys, key, p.key_dim >> log2_chunk, are_bytes, is_aligned);
        if (started.has_values())
          values.start(filling.values, value, p.output.width >> log2_chunk, has_bytes, is_aligned);
      }
      AL_UNROLL
      for (int i = 0; i < kAhead; ++i) coming[i] = i + 1 < kAhead ? coming[i + 1] : started;
      await_copies<kAhead>();
      sync_wave();
      if (now.at == Contents::kNothing) continue;

      if constexpr (sizeof(Key) == 2) {
        if (now.has_keys() && (now.has_run() ? has_bytes : has_fp8_queries))
          keys.widen(p, stage.keys, false);
      }
      if constexpr (sizeof(Value) == 2) {
        if (now.has_values() && has_bytes) values.widen(p, stage.values, Format::has_row_scales(p));
      }
      Threads::sync();
      if constexpr (sizeof(Key) == 2) {
        if (Format::needs_rope(p) && now.has_keys()) rotate(p, shared, tile, stage, now);
      }
      // With an `else` between these, clang copies the queries out and back in every turn.
      if (now.at == (wave.first_row() / kKeys - kQueryTiles) * kKeys)
        wave.take_queries(p, tile, stage);
      if (now.has_run()) wave.attend(p, shared, tile, scale, stage, now);
    }
    return wave;
  }

  // Each subtile goes through all of the item's segments before the next starts.
  static AL_DEVICE void run(const Params& p, Shared& shared) {
    if (Format::needs_rope(p)) shared.rotator.template prepare<ThreadGroup<false>>(p.rope);
    const int group_ctas = kIsDecode ? p.schedule.shape.group_ctas : 1;
    DynamicTileScheduler scheduler;
    for (int index = blockIdx.x / group_ctas; index >= 0;) {
      const CtaTile& tile = shared.tile;
      bool is_resumed = false;
      AL_NO_UNROLL
      for (int subtile = 0; subtile < kSubtiles; subtile += !is_resumed) {
        sync_block();
        if (threadIdx.x == 0) {
          WorkItem item = p.schedule.items[index];
          if (Policy::kFeatures & kInvariant)
            item = segment_at(p, item, is_resumed ? tile.key_end : item.key_begin);
          shared.tile = CtaTile::of(p, item, group_ctas);
          shared.tile.first += subtile * kRows;
          shared.tile.rows = min(tile.rows - subtile * kRows, kRows);
        }
        sync_block();
        if (uniform(tile.rows) > 0) process(p, shared, tile).finish(p, tile);
        is_resumed =
            (Policy::kFeatures & kInvariant) && uniform(tile.is_continued && tile.rows > 0);
      }
      index = uniform(tile.next);
      if constexpr (!kIsDecode) index = scheduler.advance(p, index, shared.next_item);
    }
  }
};

}  // namespace aiter_like
