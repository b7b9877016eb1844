// MLA on TMA and wgmma, for 16-bit rows that lie in runs of 8 or more (mla_roles.h has the roles).
//
// The scorer keeps the queries in registers, which leaves shared memory for three stages. A work
// item's queries go through the ring first. No warpgroup is there only to load: once both
// accumulators are done with a stage, they ask the copy engine to refill it.
//
// With one tile of rows per request this is bound by memory, and with more by the tensor cores. To
// keep those busy, a tile's weights are handed on only once the next tile's scores are under way:
// its values are then multiplied during that tile's softmax.
#pragma once

#include <ptx/tma.h>

#include <numeric>

#include "sm90/mla_roles.h"

namespace aiter_like {

// Walks through all that a block loads: each item's queries, then its keys, 64 rows at a time.
class RowCursor {
 public:
  using Params = MLAParams;
  static constexpr int kEnd = -1;

  explicit AL_DEVICE RowCursor(const Params& p) : next_item_(Tile::first_item(p.schedule)) {}

  // Moves to the next rows, and finds the `row(source)`-th of them. Returns their source.
  AL_DEVICE int advance(const Params& p, auto row, Place& place) {
    if (tiles_left_ > 0) [[likely]] {
      place = keys_.place(p, p.kCache, key_ + row(p.kCache), entry_);
      --tiles_left_, key_ += MLAStage::kRows;
      return p.kCache;
    }
    while (next_item_ >= 0) {
      const Tile tile = Tile::read(p.schedule, p.requests.heads, next_item_);
      next_item_ = uniform(tile.next);
      if (uniform(tile.rows) <= 0) continue;
      place = query_place(tile, p.requests.heads, row(p.kQueries));
      tiles_left_ = key_tiles(tile), key_ = uniform(tile.key_begin);
      keys_ = PagedKeys(p, tile);
      return Params::kQueries;
    }
    return kEnd;
  }

  // Between two moves, and early enough to hide a load.
  AL_DEVICE void look_ahead(const Params& p, int row) {
    const KeyEntry entry = keys_.find(p, p.kCache, key_ + row);
    entry_ = entry.load();
    if (entry.exists) ptx::prefetch_to_l2(entry.address + 512);  // which never faults
  }

 private:
  int next_item_, tiles_left_ = 0, key_ = 0;
  PagedKeys keys_;
  PendingIndex entry_;
};

template <class X>
struct BoxedMLA {
  using Params = MLAParams;
  using Stage = MLAStage;

  static constexpr int kThreads = 3 * kWarpgroup, kStages = 3;
  static constexpr bool kStartsEarly = true;
  static constexpr int kLastPanel = Stage::kLastPanel, kSteps = Stage::kSteps;
  static constexpr int kWarpRows = 8;  // that each warp of the accumulators looks after
  static constexpr int kScorerRegisters = 184, kAccumulatorRegisters = 160;

  struct Boxes {
    ptx::TensorMap latent, rope;
    int rows;  // a power of two
  };

  struct Boxed : Params {
    Boxes boxes[2];
    bool is_read_once;  // as far as the host can tell
  };

  struct Shared {
    Stage stages[kStages];
    union {
      Panel query_tail;  // the scorer has no registers for the queries' last 64 columns
      float normalize[Stage::kRows];  // between an item's last scores and the next item's queries
    };
    Strip query_strip;  // nor for their first 16
    StageNotes notes[kStages];
  };

  static bool suits(const Params& p) {
    // A box holds the heads of one token. With one token to a request, it may run past the last.
    const bool has_runs = p.requests.heads.divisor % kWarpRows == 0 || !p.requests.qo_indptr;
    return !p.has_fp8 && has_runs && p.page_list.pages.size > 0 &&
           p.page_list.page_size.divisor % kWarpRows == 0;
  }

  static void launch(const Params& p, const Stream& stream) {
    const auto boxes_of = [&](const RowSource& source, int64_t outer, int inner) {
      const int rows = std::max(std::gcd(inner, Stage::kRows), kWarpRows);
      const auto map_of = [&](const RowField& field) {
        const Strided<2>& data = field.data;
        return ptx::tensor_map(
            stream.device, data.data, field.width,
            {{inner, data.byte_stride[1], rows}, {outer, data.byte_stride[0], 1}});
      };
      return Boxes{map_of(source.latent), map_of(source.rope.width ? source.rope : source.latent),
                   rows};
    };
    const PageList& list = p.page_list;
    const Boxed boxed{
        p,
        {boxes_of(p.sources[Params::kQueries], p.requests.tokens, p.requests.heads.divisor),
         boxes_of(p.sources[Params::kCache], list.pages.size, list.page_size.divisor)},
        p.requests.tokens * p.requests.heads.divisor <= int64_t{p.requests.batch} * Stage::kRows};
    launch_kernel<BoxedMLA>({p.schedule.shape.blocks()}, boxed, stream);
  }

  // A warp's rows in the next refill, and where the box that holds them starts.
  struct Refill {
    int source, outer, inner;
    uint8_t exists;
  };

  // This is slow beside wgmma, so it is done before the stage is free.
  static AL_DEVICE Refill find_refill(const Boxed& p, RowCursor& cursor) {
    const int first_row = uniform(wave_id()) * kWarpRows;
    const auto row = [&](int source) {
      return lane_id() < kWarpRows ? first_row & -p.boxes[source].rows
                                   : first_row + lane_id() % kWarpRows;
    };
    Place place;
    const int source = cursor.advance(p, row, place);
    cursor.look_ahead(p, row(p.kCache));
    return {source, uniform(place.outer), uniform(place.inner),
            uint8_t(ballot(bool(place)) >> kWarpRows)};
  }

  // If a box's first row exists, the warps that have its rows share out its panels.
  static AL_DEVICE void refill(const Boxed& p, const Refill& next, Stage& stage,
                               StageNotes& notes) {
    if (next.source == RowCursor::kEnd) return;
    const Span span;
    const Boxes& boxes = p.boxes[next.source];
    const int warp = uniform(wave_id()), sharers = boxes.rows / kWarpRows;
    const int panels = next.outer >= 0 ? ceil_div(row_width(p), Panel::kColumns) : 0;
    const bool is_elected = ptx::elect_one();
    if (is_elected) {
      const uint32_t barrier = notes.loaded.address();
      const uint32_t first = stage.address() + (warp & -sharers) * kWarpRows * Panel::kRowBytes;
      const int first_panel = warp & (sharers - 1);
      const int shares = (panels - first_panel + sharers - 1) & -sharers;  // of 8 rows of a panel
      notes.exists_bytes[warp] = next.exists;
      ptx::mbarrier_arrive_expecting(barrier, shares * kWarpRows * Panel::kRowBytes);
      AL_NO_UNROLL
      for (int panel = first_panel; panel < panels; panel += sharers) {
        const bool is_rope = panel * Panel::kColumns == p.sources[0].latent.width;
        const uint32_t to = first + panel * Panel::kBytes;
        const ptx::TensorMap& map = is_rope ? boxes.rope : boxes.latent;
        const int column = is_rope ? 0 : panel * Panel::kColumns;
        p.is_read_once ? ptx::stream_box(to, map, barrier, column, next.inner, next.outer)
                       : ptx::copy_box(to, map, barrier, column, next.inner, next.outer);
      }
    }
    arrive(notes.loaded, !is_elected);
    span.end(p.profiler, Profiler::kLoad, threadIdx.x == 0);
  }

  static constexpr int kHeldSteps = kLastPanel * kSteps;
  using Queries = Array<Array<uint32_t, 4>, kHeldSteps>;  // the first is not kept

  static AL_DEVICE Queries take_queries(Shared& shared, const Stage& stage) {
    Queries queries;
    AL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t from = stage.address() + Panel::square_offset(step);
      ptx::stmatrix(ptx::shared_address(&shared.query_tail) + Panel::square_offset(step),
                    ptx::ldmatrix(from + kLastPanel * Panel::kBytes));
      AL_UNROLL
      for (int panel = 0; panel < kLastPanel; ++panel) {
        queries[panel * kSteps + step] = ptx::ldmatrix(from + panel * Panel::kBytes);
      }
    }
    ptx::stmatrix(shared.query_strip.square(), queries[0]);
    ptx::fence_async_proxy();
    ptx::sync_named<kScorerOnly, kWarpgroup>();
    return queries;
  }

  // The rows of absent keys hold whatever was there, or lay beside the last key. That may be NaN,
  // which a weight of zero would not hide.
  static AL_DEVICE void clear_absent_values(Stage& stage, uint64_t exists) {
    char* const mine = stage.panels[threadIdx.x / 16 % kLastPanel].bytes + threadIdx.x % 16 * 8;
    AL_NO_UNROLL
    for (uint64_t absent = ~exists; absent; absent &= absent - 1) {
      store(reinterpret_cast<float*>(mine + (__ffsll(absent) - 1) * Panel::kRowBytes),
            Packed<float, 2>{});
    }
  }

  static AL_DEVICE void score(const Boxed& p, Shared& shared) {
    Ring<kStages> ring;
    for_each_tile(p, [&](const Tile& tile, int item) {
      int left = key_tiles(tile);
      Weigher<X, PagedKeys> weigher(p.requests, tile);
      shared.notes[ring.stage].loaded.wait(ring.parity);
      const Queries queries = take_queries(shared, shared.stages[ring.stage]);
      arrive(shared.notes[ring.stage].weighted);
      ring.advance();

      for (bool owes_weights = false; left > 0; --left, owes_weights = true, ring.advance()) {
        Stage& stage = shared.stages[ring.stage];
        StageNotes& notes = shared.notes[ring.stage];
        Barrier& previous = shared.notes[ring.previous_stage()].weighted;
        if (owes_weights && !uniform(notes.loaded.test(ring.parity))) {
          arrive(previous);
          owes_weights = false;
        }
        notes.loaded.wait(ring.parity);
        const Span span;

        const Descriptor keys = Descriptor::of(stage.address());
        typename Weigher<X, PagedKeys>::Scores scores;
        const bool is_wide = row_width(p) > kMLAMaxLatent;
        if (is_wide) {  // first: after a branch, ptxas would end the group with an idle product
          ptx::wgmma_begin();
          const Descriptor tail = Descriptor::of(ptx::shared_address(&shared.query_tail));
          AL_UNROLL
          for (int i = 0; i < kSteps; ++i) {
            ptx::wgmma(X{}, scores, tail + i * 32,
                       keys + Stage::step_offset(kLastPanel * kSteps + i), i > 0);
          }
        }
        ptx::wgmma_begin();
        ptx::wgmma(X{}, scores, shared.query_strip.descriptor(), keys + 0, is_wide);
        AL_UNROLL
        for (int i = 1; i < kHeldSteps; ++i) {
          ptx::wgmma(X{}, scores, queries[i], keys + Stage::step_offset(i));
        }
        ptx::wgmma_commit();
        arrive(previous, owes_weights);
        ptx::wgmma_wait<0>();
        ptx::pin(scores);

        weigher.weigh(p, item, scores, stage, notes);
        if (~notes.exists) [[unlikely]]
          clear_absent_values(stage, notes.exists);
        ptx::fence_async_proxy();
        span.end(p.profiler, Profiler::kCompute, threadIdx.x == 2 * kWarpgroup);
      }

      weigher.finish(p, item, shared.normalize);
      arrive(shared.notes[ring.previous_stage()].weighted);
      ptx::sync_named<kNormalizeWasRead, kThreads>();
    });
  }

  static AL_DEVICE void accumulate(const Boxed& p, Shared& shared, int half) {
    RowCursor cursor(p);
    Ring<kStages> ring{.parity = 1};  // a lap early, which finds every stage free and fills it
    int idle_stages = kStages + 1;    // that lap, and the queries
    for_each_tile(p, [&](const Tile& tile, int item) {
      OutputHalf<X, 1> output;
      for (int left = key_tiles(tile); left > 0; ring.advance()) {
        Stage& stage = shared.stages[ring.stage];
        StageNotes& notes = shared.notes[ring.stage];
        const Refill next = find_refill(p, cursor);
        notes.weighted.wait(ring.parity);
        if (idle_stages > 0) {
          --idle_stages;
        } else {
          output.add(half, stage, notes, --left == 0, shared.normalize);
          ptx::sync_named<kAccumulatorsOnly, 2 * kWarpgroup>();
        }
        refill(p, next, stage, notes);
      }
      idle_stages = 1;
      output.store(p, half, item);
    });
  }

  static AL_DEVICE void run(const Boxed& p, Shared& shared) {
    prefetch_first_reads<PagedKeys>(p);
    if (threadIdx.x < kStages) {
      shared.notes[threadIdx.x].loaded.init(2 * kWarpgroup);
      shared.notes[threadIdx.x].weighted.init(kWarpgroup);
    }
    if (wave_id() == 1 && ptx::elect_one()) {
      for (const Boxes& boxes : p.boxes) {
        ptx::prefetch_tensor_map(boxes.latent);
        ptx::prefetch_tensor_map(boxes.rope);
      }
    }
    for (Stage& stage : shared.stages) stage.clear_unused(row_width(p));
    ptx::fence_async_proxy();
    sync_block();
    await_kernel_before();
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role == 2) {
      ptx::claim_registers<kScorerRegisters>();
      score(p, shared);
    } else {
      ptx::release_registers<kAccumulatorRegisters>();
      accumulate(p, shared, role);
    }
  }
};

}  // namespace aiter_like
