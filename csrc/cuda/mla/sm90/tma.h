// MLA on TMA and wgmma, for 16-bit rows that lie in runs of 8 or more (warpgroups.h has the roles).
//
// The QK warpgroup keeps the queries in registers, which leaves shared memory for three stages. A
// work item's queries go through the ring first. No warpgroup is there only to load: once both PV
// warpgroups are done with a stage, they ask TMA to refill it.
//
// With one tile of rows per request this is bound by memory, and with more by the tensor cores. To
// keep those busy, a tile's P is handed on only once the next tile's Q K is under way: its P V
// then runs during that tile's softmax.
#pragma once

#include <ptx/tma.h>

#include <numeric>

#include "mla/sm90/warpgroups.h"

namespace aiter_like {

// Walks through all that a block loads: each item's queries, then its keys, 64 rows at a time.
template <class Policy>
class RowCursor {
 public:
  AL_USE_POLICY(Policy);
  static constexpr int kEnd = -1;

  explicit AL_DEVICE RowCursor(const Params& p) : next_item_(first_item(p.schedule)) {}

  // Moves to the next rows, and finds the `row(source)`-th of them. Returns their source.
  AL_DEVICE int advance(const Params& p, auto row, RowIndex& place) {
    if (tiles_left_ > 0) [[likely]] {
      place = keys_.place(p, key_ + row(p.kCache), entry_);
      --tiles_left_, key_ += MLAStage::kRows;
      return p.kCache;
    }
    while (next_item_ >= 0) {
      const CtaTile tile = MlaTiles<Policy>::read(p, next_item_);
      next_item_ = uniform(tile.next);
      if (uniform(tile.rows) <= 0) continue;
      place = query_index(p, tile, row(p.kQueries));
      tiles_left_ = key_tiles(tile), key_ = uniform(tile.key_begin);
      keys_ = Keys(p, tile, tile.key_end);
      return Params::kQueries;
    }
    return kEnd;
  }

  // Between two moves, and early enough to hide a load.
  AL_DEVICE void look_ahead(const Params& p, int row) {
    const KeyEntry entry = keys_.find(p, key_ + row);
    entry_ = entry.load();
    if (entry.exists) ptx::prefetch_to_l2(entry.address + 512);  // which never faults
  }

 private:
  int next_item_, tiles_left_ = 0, key_ = 0;
  Keys keys_;
  PendingIndex entry_;
};

template <class Policy>
struct Sm90MlaTma {
  AL_USE_POLICY(Policy);
  using Stage = MLAStage;

  static constexpr int kThreads = 3 * kWarpgroup, kStages = 3;
  static constexpr bool kStartsEarly = true;
  static constexpr MLATile kTile{Stage::kRows, Stage::kRows, 1};
  static constexpr int kLastSubtile = Stage::kLastSubtile, kSteps = Stage::kSteps;
  static constexpr int kWarpRows = kMLARunRows;  // that each warp of the PV warpgroups looks after
  static constexpr int kQkRegisters = 184, kPvRegisters = 160;

  struct TensorMaps {
    ptx::TensorMap latent, rope;
    int rows;  // a power of two
  };

  struct TmaParams : Params {
    TensorMaps maps[2];
    bool is_read_once;  // as far as the host can tell
  };

  struct Shared {
    Stage stages[kStages];
    union {
      SmemTileSw128
          query_tail;  // the QK warpgroup has no registers for the queries' last 64 columns
      float normalize[Stage::kRows];  // between an item's last scores and the next item's queries
    };
    SmemTileNoSwizzle query_strip;  // nor for their first 16
    StageMetadata metadata[kStages];
  };

  static void launch(const Params& p, const Stream& stream) {
    const auto maps_of = [&](const RowSource& source, int64_t outer, int inner) {
      const int rows = std::max(std::gcd(inner, Stage::kRows), kWarpRows);
      const auto map_of = [&](const RowField& field) {
        const Strided<2>& data = field.data;
        return ptx::tensor_map(
            stream.device, data.data, field.width,
            {{inner, data.byte_stride[1], rows}, {outer, data.byte_stride[0], 1}});
      };
      return TensorMaps{map_of(source.latent),
                        map_of(source.rope.width ? source.rope : source.latent), rows};
    };
    const PageTable& list = p.page_table;
    // Keys that a CTA group shares give way too, if it has segments' results to keep in L2.
    const ScheduleShape& shape = p.schedule.shape;
    const int once_rows = shape.log2_segment ? shape.work_tile_rows() : Stage::kRows;
    const TmaParams params{
        p,
        {maps_of(p.sources[Params::kQueries], p.requests.tokens, p.requests.heads.divisor),
         maps_of(p.sources[Params::kCache], list.pages.size, list.page_size.divisor)},
        p.requests.tokens * p.requests.heads.divisor <= int64_t{p.requests.batch} * once_rows};
    launch_kernel<Sm90MlaTma>({p.schedule.shape.blocks()}, params, stream);
  }

  // A warp's rows in the next refill, and where the box that holds them starts.
  struct Refill {
    int source, outer, inner;
    uint8_t valid;
  };

  // This is slow beside wgmma, so it is done before the stage is free.
  static AL_DEVICE Refill find_refill(const TmaParams& p, RowCursor<Policy>& cursor) {
    const int first_row = uniform(wave_id()) * kWarpRows;
    const auto row = [&](int source) {
      return lane_id() < kWarpRows ? first_row & -p.maps[source].rows
                                   : first_row + lane_id() % kWarpRows;
    };
    RowIndex place;
    const int source = cursor.advance(p, row, place);
    cursor.look_ahead(p, row(p.kCache));
    return {source, uniform(place.outer), uniform(place.inner),
            uint8_t(ballot(bool(place)) >> kWarpRows)};
  }

  // If a box's first row exists, the warps that have its rows share out its subtiles.
  static AL_DEVICE void refill(const TmaParams& p, const Refill& next, Stage& stage,
                               StageMetadata& metadata) {
    if (next.source == RowCursor<Policy>::kEnd) return;
    const Span span;
    const TensorMaps& maps = p.maps[next.source];
    const int warp = uniform(wave_id()), sharers = maps.rows / kWarpRows;
    const int subtiles = next.outer >= 0 ? ceil_div(p.row_width(), SmemTileSw128::kColumns) : 0;
    const bool is_elected = ptx::elect_one();
    if (is_elected) {
      const uint32_t barrier = metadata.full.address();
      const uint32_t first =
          stage.address() + (warp & -sharers) * kWarpRows * SmemTileSw128::kRowBytes;
      const int first_subtile = warp & (sharers - 1);
      const int shares =
          (subtiles - first_subtile + sharers - 1) & -sharers;  // of 8 rows of a subtile
      metadata.valid_bytes[warp] = next.valid;
      ptx::mbarrier_arrive_expecting(barrier, shares * kWarpRows * SmemTileSw128::kRowBytes);
      AL_NO_UNROLL
      for (int subtile = first_subtile; subtile < subtiles; subtile += sharers) {
        const bool is_rope = subtile * SmemTileSw128::kColumns == p.sources[0].latent.width;
        const uint32_t to = first + subtile * SmemTileSw128::kBytes;
        const ptx::TensorMap& map = is_rope ? maps.rope : maps.latent;
        const int column = is_rope ? 0 : subtile * SmemTileSw128::kColumns;
        p.is_read_once ? ptx::tma_load_once(to, map, barrier, column, next.inner, next.outer)
                       : ptx::tma_load(to, map, barrier, column, next.inner, next.outer);
      }
    }
    arrive(metadata.full, !is_elected);
    span.end(p.profiler, Profiler::kLoad, threadIdx.x == 0);
  }

  static constexpr int kHeldSteps = kLastSubtile * kSteps;
  using Queries = Array<Array<uint32_t, 4>, kHeldSteps>;  // the first is not kept

  static AL_DEVICE Queries take_queries(Shared& shared, const Stage& stage) {
    Queries queries;
    // Without `uniform`, each step's address would be held in a register for good.
    const uint32_t tail = uniform(ptx::shared_address(&shared.query_tail));
    AL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t from = stage.address() + SmemTileSw128::ldmatrix_offset(step);
      ptx::stmatrix(tail + SmemTileSw128::ldmatrix_offset(step),
                    ptx::ldmatrix(from + kLastSubtile * SmemTileSw128::kBytes));
      AL_UNROLL
      for (int subtile = 0; subtile < kLastSubtile; ++subtile) {
        queries[subtile * kSteps + step] = ptx::ldmatrix(from + subtile * SmemTileSw128::kBytes);
      }
    }
    ptx::stmatrix(shared.query_strip.ldmatrix_address(), queries[0]);
    ptx::fence_async_proxy();
    ptx::sync_named<kQkOnly, kWarpgroup>();
    return queries;
  }

  // The rows of absent keys hold whatever was there, or lay beside the last key. That may be NaN,
  // which a P of zero would not hide.
  static AL_DEVICE void clear_absent_values(Stage& stage, uint64_t valid) {
    char* const mine = stage.subtiles[threadIdx.x / 16 % kLastSubtile].bytes + threadIdx.x % 16 * 8;
    AL_NO_UNROLL
    for (uint64_t absent = ~valid; absent; absent &= absent - 1) {
      store(reinterpret_cast<float*>(mine + (__ffsll(absent) - 1) * SmemTileSw128::kRowBytes),
            Packed<float, 2>{});
    }
  }

  static AL_DEVICE void run_qk(const TmaParams& p, Shared& shared) {
    PipelineState<kStages> state;
    MlaTiles<Policy>::for_each(p, [&](const CtaTile& tile, int item) {
      int left = key_tiles(tile);
      QkSoftmax<Policy> softmax(p, tile);
      shared.metadata[state.stage].full.wait(state.parity);
      const Queries queries = take_queries(shared, shared.stages[state.stage]);
      arrive(shared.metadata[state.stage].has_probs);
      state.advance();

      for (bool owes_probs = false; left > 0; --left, owes_probs = true, state.advance()) {
        Stage& stage = shared.stages[state.stage];
        StageMetadata& metadata = shared.metadata[state.stage];
        Barrier& previous = shared.metadata[state.previous_stage()].has_probs;
        if (owes_probs && !uniform(metadata.full.test(state.parity))) {
          arrive(previous);
          owes_probs = false;
        }
        metadata.full.wait(state.parity);
        const Span span;

        const Descriptor keys = Descriptor::of(stage.address());
        typename QkSoftmax<Policy>::Scores scores;
        const bool is_wide = p.row_width() > kMLAMaxLatent;
        if (is_wide) {  // first: after a branch, ptxas would end the group with an idle product
          ptx::wgmma_begin();
          const Descriptor tail = Descriptor::of(ptx::shared_address(&shared.query_tail));
          AL_UNROLL
          for (int i = 0; i < kSteps; ++i) {
            ptx::wgmma(X{}, scores, tail + i * 32,
                       keys + Stage::step_offset(kLastSubtile * kSteps + i), i > 0);
          }
        }
        ptx::wgmma_begin();
        ptx::wgmma(X{}, scores, shared.query_strip.descriptor(), keys + 0, is_wide);
        AL_UNROLL
        for (int i = 1; i < kHeldSteps; ++i) {
          ptx::wgmma(X{}, scores, queries[i], keys + Stage::step_offset(i));
        }
        ptx::wgmma_commit();
        arrive(previous, owes_probs);
        ptx::wgmma_wait<0>();
        ptx::pin(scores);

        softmax.step(p, item, scores, stage, metadata);
        if (~metadata.valid) [[unlikely]]
          clear_absent_values(stage, metadata.valid);
        ptx::fence_async_proxy();
        span.end(p.profiler, Profiler::kCompute, threadIdx.x == 2 * kWarpgroup);
      }

      softmax.finish(p, item, shared.normalize);
      arrive(shared.metadata[state.previous_stage()].has_probs);
      ptx::sync_named<kNormalizeWasRead, kThreads>();
    });
  }

  static AL_DEVICE void run_pv(const TmaParams& p, Shared& shared, int half) {
    RowCursor<Policy> cursor(p);
    PipelineState<kStages> state{.parity =
                                     1};  // a lap early, which finds every stage free and fills it
    int idle_stages = kStages + 1;        // that lap, and the queries
    MlaTiles<Policy>::for_each(p, [&](const CtaTile& tile, int item) {
      PvAccumulator<Policy, 1> output;
      for (int left = key_tiles(tile); left > 0; state.advance()) {
        Stage& stage = shared.stages[state.stage];
        StageMetadata& metadata = shared.metadata[state.stage];
        const Refill next = find_refill(p, cursor);
        metadata.has_probs.wait(state.parity);
        if (idle_stages > 0) {
          --idle_stages;
        } else {
          output.add(p, half, stage, metadata, --left == 0, shared.normalize);
          ptx::sync_named<kPvOnly, 2 * kWarpgroup>();
        }
        refill(p, next, stage, metadata);
      }
      idle_stages = 1;
      output.finish(p, half, item);
    });
  }

  static AL_DEVICE void run(const TmaParams& p, Shared& shared) {
    prefetch_first_reads<Keys>(p);
    if (threadIdx.x < kStages) {
      shared.metadata[threadIdx.x].full.init(2 * kWarpgroup);
      shared.metadata[threadIdx.x].has_probs.init(kWarpgroup);
    }
    if (wave_id() == 1 && ptx::elect_one()) {
      for (const TensorMaps& maps : p.maps) {
        ptx::prefetch_tensor_map(maps.latent);
        ptx::prefetch_tensor_map(maps.rope);
      }
    }
    for (Stage& stage : shared.stages) stage.clear_unused(p.row_width());
    ptx::fence_async_proxy();
    sync_block();
    wait_for_prior_grid();
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role == 2) {
      ptx::claim_registers<kQkRegisters>();
      run_qk(p, shared);
    } else {
      ptx::release_registers<kPvRegisters>();
      run_pv(p, shared, role);
    }
  }
};

}  // namespace aiter_like
