// GQA on a wave's matrix instructions: mma.sync or MFMA, through the vendor's `Matrix`.
//
// A block walks its keys 32 at a time, through a ring of stages that the vendor's `Copies` keeps
// filled. The queries come first, through the same stages, and then stay in registers. Each wave
// owns 16 or 32 rows. With one wave it decodes, which is bound by memory. With more it is the
// portable prefill, which is bound by reading shared memory, or on AMD by arithmetic.
//
// A 16-bit `Matrix` has fp8 rows widened in their stage, once for all the waves. An fp8 one takes
// them as they are. Q K may have a `KeyMatrix` of its own.
#pragma once

#include "copies.h"
#include "kernels/attention/common/accumulator.h"
#include "kernels/attention/common/fp8_scores.h"
#include "kernels/attention/common/tile_scheduler.h"
#include "kernels/attention/gqa/custom_mask.h"
#include "kernels/attention/gqa/rope.h"
#include "matrix.h"

namespace aiter_like {

// The options of an Fp8Row. Rotated keys are no longer fp8.
constexpr Features kFp8GqaOptions = kAnyGqaOption & ~(kAnyFormat | kUnrotatedRows);

template <class Policy, int kWaves, int kTileRows = kPrefillRows,
          class WaveMma = IfFp8Scores<Policy, WaveMatrixFp8, WaveMatrix<typename Policy::Element>>,
          class KeyMatrix = WaveMma>
struct PortableGqa {
  AL_USE_POLICY(Policy);
  using Matrix = WaveMma;
  using Key = typename KeyMatrix::Element;
  using Value = typename Matrix::Element;
  using Threads = ThreadGroup<kWaves == 1>;

  static constexpr int kKeyDim = AL_KEY_DIM, kValueDim = AL_VALUE_DIM;
  static constexpr int kAhead = 1;  // tiles in flight
  static constexpr int kThreads = kWaves * kWaveSize;
  static constexpr int kRows = kWaves * Matrix::kRows, kKeys = Matrix::kKeys;
  static constexpr int kSubtiles = kWaves > 1 ? kTileRows / kRows : 1;  // of a tile, taken in turn
  static constexpr int kQueryTiles = ceil_div(kRows, kKeys), kStages = stages_for(kAhead);
  static constexpr int kSteps = kKeyDim / KeyMatrix::kStep;
  static constexpr int kOutputs = ceil_div(kValueDim, Matrix::kOutputColumns);
  static constexpr int kKeyPitch = kKeyDim + KeyMatrix::kPadding;
  static constexpr int kValuePitch = kValueDim + Matrix::kValuePadding;
  static constexpr int kLanesPerRow = 8, kRowsPerPass = kThreads / kLanesPerRow;
  static constexpr int kPasses = ceil_div(kKeys, kRowsPerPass);

  using Accumulator = WaveAccumulator<Matrix, kOutputs>;

  // Steps of the queries that wait in shared memory, where a lane would run out of registers.
  // An A100 has the fewest to spare, since it decodes fp8 in software, but has the memory for more.
  static constexpr bool kIsTight = sizeof(Accumulator::output) > 256;
  static constexpr bool kIsTightest =
      kIsTight && kNativeE4M3 == DType::kOther && kMaxSharedBytes > 128 * 1024;
  static constexpr int kSharedSteps = kIsTightest ? 7 : kIsTight ? 3 : 0;
  static constexpr int kHeldSteps = kSteps - kSharedSteps;
  struct alignas(16) Query {
    typename KeyMatrix::Query words;
  };

  using Custom = RequestMask<kIsTight ? 2 : 4>;  // not measured

  // A product may read past a short value's row, into columns that are never stored.
  struct Stage {
    alignas(16) Value values[kKeys][kValuePitch];
    alignas(16) Key keys[kKeys][kKeyPitch];
  };

  struct Shared {
    Stage stages[kStages];
    Query shared_steps[kSharedSteps ? kSharedSteps * kThreads : 1];
    RowRotator<X, kKeyDim> rotator;
    CtaTile tile;
    uint32_t visible[kWaves];
    int next_item;
  };

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<PortableGqa>({p.schedule.shape.blocks()}, p, stream);
  }

  // Brings 32 rows to shared memory, with 8 lanes on a row.
  template <class T, int kDim, int kPitch>
  struct RowCopies {
    using Rows = T[kKeys][kPitch];
    static constexpr int kRun = 16 / sizeof(T);  // a chunk, which is what a lane copies at once
    static constexpr int kFp8Chunks = ceil_div(kDim / 16, kLanesPerRow);  // for a lane and a row
    static constexpr int kChunks = Format::kHas16Bit ? kDim / 8 / kLanesPerRow : kFp8Chunks;

    Copies<kPasses * kChunks, kWaves == 1> copies;

    static AL_DEVICE bool has_rows() {
      return kRowsPerPass <= kKeys || wave_id() * kWaveSize < kKeys * kLanesPerRow;
    }
    static AL_DEVICE int row(int pass) {
      return pass * kRowsPerPass + Threads::index() / kLanesPerRow;
    }
    static AL_DEVICE int chunk(int i) { return i * kLanesPerRow + threadIdx.x % kLanesPerRow; }
    static AL_DEVICE bool has_fp8_chunk(int i) {
      return (i + 1) * kLanesPerRow <= kDim / 16 || chunk(i) < kDim / 16;
    }

    // Lane l brings the address of row l % 32, or null for zeros. fp8 fills half of a 16-bit row.
    AL_DEVICE void start(Rows& rows, const char* address, bool is_fp8) {
      if (!has_rows()) return;
      Array<CopySource, kPasses> from;  // all first, since shuffles would queue behind copies
      AL_UNROLL
      for (int pass = 0; pass < kPasses; ++pass)
        from[pass] = {shuffle(CopySource::of(address).bytes, row(pass))};
      AL_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        T* const to = &rows[row(0)][chunk(0) * kRun] + pass * kRowsPerPass * kPitch;
        AL_UNROLL
        for (int i = 0; i < kChunks; ++i) {
          if (is_fp8 && !has_fp8_chunk(i)) continue;
          copies.start(pass * kChunks + i, to + i * kLanesPerRow * kRun, from[pass],
                       chunk(0) * 16 + i * kLanesPerRow * 16);
        }
      }
    }

    AL_DEVICE void land(Rows& rows) const {
      if (!has_rows()) return;
      AL_UNROLL
      for (int i = 0; i < kPasses * kChunks; ++i) {
        if (Format::kHas16Bit || has_fp8_chunk(i % kChunks))
          copies.land(i, &rows[row(i / kChunks)][chunk(i % kChunks) * kRun]);
      }
    }

    // A lane converts the fp8 that it copied, and the results cover its neighbours' fp8.
    static AL_DEVICE void widen_fp8(Rows& rows, DType dtype) {
      constexpr int kAtOnce = std::min(kPasses, (kIsTightest ? 2 : 4) / kFp8Chunks);  // passes
      if (!has_rows()) return;
      AL_NO_UNROLL
      for (int pass = 0; pass < kPasses; pass += kAtOnce) {
        const auto row_of = [&](int i) { return rows[row(pass + i / kFp8Chunks)]; };
        Array<Packed<fp8, 16>, kAtOnce * kFp8Chunks> bytes;
        AL_UNROLL
        for (int i = 0; i < kAtOnce * kFp8Chunks; ++i) {
          bytes[i] = load<16>(reinterpret_cast<const fp8*>(row_of(i) + chunk(i % kFp8Chunks) * 8));
        }
        sync_wave();
        AL_UNROLL
        for (int i = 0; i < kAtOnce * kFp8Chunks; ++i) {
          if (!has_fp8_chunk(i % kFp8Chunks)) continue;
          T* const to = row_of(i) + chunk(i % kFp8Chunks) * 16;
          if constexpr (kHasFp8Scores<Policy>) {
            store(to, e4m3_run_to_fp16(bytes[i]));
          } else {
            store_widened(to, to + 8, bytes[i], dtype);
          }
        }
      }
    }
  };

  // What a stage holds: keys from `first` on, or if that is negative queries from the end.
  struct Contents {
    static constexpr int kNothing = INT32_MAX;
    int first = kNothing;
    uint32_t valid = 0;

    AL_DEVICE bool has_keys() const { return first >= 0 && first != kNothing; }
    AL_DEVICE int first_row() const { return first + kQueryTiles * kKeys; }
  };

  // Walks an item's queries, then those of its key tiles that a custom mask does not hide.
  struct Cursor {
    int first = -kQueryTiles * kKeys;
    uint32_t visible = 0;  // a bit for this tile and for each after it, up to `scanned`
    int scanned;

    AL_DEVICE void advance(const Params& p, Shared& shared, const CtaTile& tile,
                           const Custom& custom) {
      first += kKeys, visible >>= 1;
      if (first < 0) return;
      first = max(first, tile.key_begin);
      if (Mask::is_custom(p)) {
        for (; !visible && scanned < tile.key_end; scanned += 32 * kKeys) {
          first = scanned;
          visible = custom.visible_tiles(p, tile, first, shared.visible);
        }
        const int hidden = visible ? first_lane(visible) : 0;
        first = visible ? first + hidden * kKeys : tile.key_end, visible >>= hidden;
        wait_for_loads();
      }
      first = uniform(first < tile.key_end ? first : Contents::kNothing);
    }
  };

  // What one wave computes.
  struct Wave {
    Query* shared_steps;
    Array<Query, kHeldSteps> held;
    Accumulator accumulator;
    Array<typename Mask::Range, Matrix::kLaneRows> ranges{};

    static AL_DEVICE int first_row() { return kWaves > 1 ? wave_id() * Matrix::kRows : 0; }
    static AL_DEVICE int row(int r) { return first_row() + Matrix::row(r); }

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
            &stage.keys[first_row() % kKeys][i * KeyMatrix::kStep]);
      }
    }

    AL_DEVICE void attend(const Params& p, const CtaTile& tile, const Custom& custom, float scale,
                          const Stage& stage, Contents keys) {
      Array<uint32_t, Matrix::kLaneRows> visible;
      AL_UNROLL
      for (int r = 0; r < Matrix::kLaneRows; ++r) {
        visible[r] = keys.valid & ranges[r].bits_from(keys.first);
      }
      if (Mask::is_custom(p)) {
        const auto allowed = custom.template visible_keys<Matrix>(p, tile, first_row(), keys.first);
        AL_UNROLL
        for (int r = 0; r < Matrix::kLaneRows; ++r) visible[r] &= allowed[r];
        wait_for_loads();
      }
      if (!ballot(visible[0] | visible[Matrix::kLaneRows - 1])) return;

      typename Matrix::Scores scores{};
      AL_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        KeyMatrix::template add_scores<kKeyPitch>(scores, query(i),
                                                  &stage.keys[0][i * KeyMatrix::kStep]);
      }
      if (ScoreMod::is_active(p)) {
        AL_UNROLL
        for (int r = 0; r < Matrix::kLaneRows; ++r)
          ScoreMod::template apply<Matrix>(p, tile, row(r), keys.first, scale, scores[r]);
      }
      const auto probs = accumulator.softmax_step(scores, visible, scale);
      AL_UNROLL
      for (int i = 0; i < kOutputs; ++i) {
        Matrix::template add_values<kValuePitch>(accumulator.output[i], probs,
                                                 &stage.values[0][i * Matrix::kOutputColumns]);
      }
    }

    AL_DEVICE void finish(const Params& p, const CtaTile& tile) const {
      AL_UNROLL
      for (int r = 0; r < Matrix::kLaneRows; ++r) {
        const SoftmaxResult result = accumulator.softmax[r].finish(
            p.score_scale.of(tile.kv_head()), p.value_scale.of(tile.kv_head()));
        const auto [to, factor] = tile.finish_row(p, row(r), result, Matrix::lane_column() == 0);
        AL_UNROLL
        for (int i = 0; i < kOutputs; ++i) {
          const int first = i * Matrix::kOutputColumns;
          const auto& values = accumulator.output[i][r];
          Format::has_fp8_output(p, tile)
              ? store_fp8_values<Matrix>(p.output, to, first, kValueDim, values, factor)
              : store_values<Matrix>(to, kDTypeOf<X>, first, kValueDim, values, factor);
        }
      }
    }
  };

  static AL_DEVICE void rotate(const Params& p, Shared& shared, const CtaTile& tile, Stage& stage,
                               Contents now) {
    const bool has_offset = p.rope.k_offsets && tile.request >= 0;
    const int64_t offset = has_offset ? p.rope.k_offsets[tile.request] : 0;
    const int rows = now.has_keys() ? kKeys : min(tile.rows - now.first_row(), kKeys);
    shared.rotator.template rotate<Threads>(stage.keys, rows, [&](int row) {
      if (now.has_keys()) return offset + now.first + row;
      row += now.first_row();
      return p.rope.q_positions ? p.rope.q_positions[tile.first_token + tile.query(p, row).token]
                                : offset + tile.position(p, row);
    });
    wait_for_loads();
    Threads::sync();
  }

  static AL_DEVICE Wave process(const Params& p, Shared& shared, const CtaTile& tile) {
    const bool has_fp8 = Format::is_fp8(p.k.dtype);
    const bool has_fp8_queries = kHasFp8Scores<Policy> || Format::has_fp8_queries(p);
    const float scale = p.score_scale.of(tile.kv_head());
    const Keys source(p, tile, tile.keys);
    const Custom custom = Mask::is_custom(p) ? Custom::find(p, tile) : Custom{};
    const int my_row = lane_id() % kKeys;
    Cursor next{.scanned = tile.key_begin};
    PendingIndex entry;  // of this lane's key in the next tile
    RowCopies<Key, kKeyDim, kKeyPitch> keys{};
    RowCopies<Value, kValueDim, kValuePitch> values{};
    Array<Contents, kAhead> coming;
    Wave wave{shared.shared_steps + Threads::index()};

    // Each turn starts filling one stage, and uses the one that was started kAhead turns before.
    for (int turn = 0; turn < kAhead || coming[0].first != Contents::kNothing; ++turn) {
      Stage& filling = shared.stages[(turn + kAhead) % kStages];
      Stage& stage = shared.stages[turn % kStages];
      const Contents now = coming[0];
      Contents started{next.first};
      Threads::sync();
      wait_for_loads();
      keys.land(stage.keys);
      values.land(stage.values);
      if (started.first != Contents::kNothing) {
        const bool has_keys = started.has_keys();
        const RowIndex place =
            has_keys ? Keys::place(p, started.first + my_row, entry) : RowIndex{};
        started.valid = ballot(bool(place));
        const char* const key = has_keys ? place.in(p.k, tile.kv_head())
                                         : tile.query_address(p, started.first_row() + my_row);
        const char* const value = place.in(p.v, tile.kv_head());
        // Behind the copies, the page table's entry would arrive only after them.
        next.advance(p, shared, tile, custom);
        if (Contents{next.first}.has_keys()) entry = source.look_up(p, next.first + my_row);
        keys.start(filling.keys, key, has_keys ? has_fp8 : has_fp8_queries);
        if (has_keys) values.start(filling.values, value, has_fp8);
      }
      AL_UNROLL
      for (int i = 0; i < kAhead; ++i) coming[i] = i + 1 < kAhead ? coming[i + 1] : started;
      await_copies<kAhead>();
      sync_wave();
      if (now.first == Contents::kNothing) continue;

      if constexpr (sizeof(Key) == 2) {
        if (now.has_keys() ? has_fp8 : has_fp8_queries) keys.widen_fp8(stage.keys, p.k.dtype);
      }
      if constexpr (sizeof(Value) == 2) {
        if (now.has_keys() && has_fp8) values.widen_fp8(stage.values, p.k.dtype);
      }
      Threads::sync();
      if constexpr (sizeof(Key) == 2) {
        if (Format::needs_rope(p)) rotate(p, shared, tile, stage, now);
      }
      // With an `else` between these, clang copies the queries out and back in every turn.
      if (now.first == (wave.first_row() / kKeys - kQueryTiles) * kKeys)
        wave.take_queries(p, tile, stage);
      if (now.has_keys()) wave.attend(p, tile, custom, scale, stage, now);
    }
    return wave;
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    if (Format::needs_rope(p)) shared.rotator.template prepare<ThreadGroup<false>>(p.rope);
    const int group_ctas = kWaves > 1 ? 1 : p.schedule.shape.group_ctas;
    DynamicTileScheduler scheduler;
    for (int index = blockIdx.x / group_ctas; index >= 0;) {
      const CtaTile& tile = shared.tile;
      AL_NO_UNROLL
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        sync_block();
        if (threadIdx.x == 0) {
          shared.tile = CtaTile::of(p, p.schedule.items[index], group_ctas);
          shared.tile.first += subtile * kRows;
          shared.tile.rows = min(tile.rows - subtile * kRows, kRows);
        }
        sync_block();
        if (uniform(tile.rows) > 0) process(p, shared, tile).finish(p, tile);
      }
      index = uniform(tile.next);
      if constexpr (kWaves > 1) index = scheduler.advance(p, index, shared.next_item);
    }
  }
};

}  // namespace aiter_like
