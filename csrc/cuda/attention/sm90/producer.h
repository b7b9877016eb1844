// The producer warpgroup of Hopper's prefill.
//
// Each of its warps brings a quarter of a tile's rows. If they all exist and lie in long enough
// runs, TMA takes them. Otherwise the warp gathers them with cp.async, which serves small pages and
// odd groups, and writes zeros where unused cache might hold NaN.
#pragma once

#include "attention/sm90/shared.h"
#include "kernels/attention/common/tile_scheduler.h"

namespace aiter_like {

template <class Policy>
class Sm90PrefillProducer {
 public:
  AL_USE_POLICY(Policy);
  using Shared = Sm90PrefillShared<Policy>;
  static constexpr int kNamedBarrier = 1;

  AL_DEVICE Sm90PrefillProducer(const Sm90PrefillParams& p, Shared& shared)
      : p_(p), shared_(shared) {}

  // A tile's keys go with the values of the tile before, as the consumers use them.
  AL_DEVICE void run() {
    // It starts a lap early, which finds every stage free.
    PipelineState<Shared::kStages> state{.parity = 1}, previous = state;
    TileRows keys, values;
    find_item(blockIdx.x);
    for (begin_item(); tiles_left_ > 0 || values.kv_head >= 0; previous = state, state.advance()) {
      keys = tiles_left_ > 0 ? load_keys(state) : TileRows{};
      if (values.kv_head >= 0) {
        auto& barriers = shared_.values_barriers[previous.stage];
        await(barriers.empty, previous.parity);
        load(shared_.values[previous.stage], barriers, p_.v, p_.v_map, values);
      }
      values = keys;
      if (tiles_left_ == 0) continue;
      if (Shared::kQueryStages == 1 && owes_queries_) load_queries();
      if (--tiles_left_ <= 1 && found_ == items_) find_item(next_);
      if (tiles_left_ == 0) begin_item();
      sync_wave();
    }
    if (Shared::kQueryStages == 1 && owes_queries_) load_queries();
    finish_gather<0>();
    if constexpr (Shared::kHasFp8) stop_converter(previous);
  }

 private:
  static constexpr int kWarpKeys = Shared::kWarpKeys, kLanesPerRow = 8;
  static constexpr int kRowsPerPass = kWaveSize / kLanesPerRow;

  // Of a tile's keys or values. A lane has the place of one.
  struct TileRows {
    RowIndex place;
    int kv_head = -1;  // if there is no tile
  };

  AL_DEVICE int my_key() const { return warp_ * kWarpKeys + lane_id() % kWarpKeys; }
  AL_DEVICE int my_query() const { return warp_ * kWaveSize + lane_id(); }
  static AL_DEVICE int part() { return lane_id() % kLanesPerRow; }

  AL_DEVICE CtaTile tile() const { return CtaTile::of(p_, shared_.found[items_ % 2], 1); }

  // A tile ahead of its use, since this is a chain of slow loads.
  AL_DEVICE void find_item(int index) {
    if (my_query() == 0) {
      if (index == kDynamic) {
        index = take_dynamic_item(p_);
        const int later = index + gridDim.x;  // is taken about an item from now
        if (index >= 0 && later < p_.schedule.summary->work_tiles) {
          ptx::prefetch_to_l2(p_.schedule.items + later);
        }
      }
      const WorkItem item = index < 0 ? WorkItem{} : p_.schedule.items[index];
      shared_.found[found_ % 2] = {item, p_.score_scale.of(item.head_set),
                                   p_.value_scale.of(item.head_set)};
    }
    ++found_;
  }

  // A block whose first item is empty has no others. Queries that have no second stage to go to
  // wait until the item's first keys are on their way.
  AL_DEVICE void begin_item() {
    finish_gather<0>();
    ptx::sync_named<kNamedBarrier, kWarpgroup>();
    const CtaTile now = tile();
    owes_queries_ = true;
    if constexpr (Shared::kQueryStages > 1) load_queries();
    if (uniform(now.rows) <= 0) return;
    const char* const query = owes_queries_ ? now.query_address(p_, my_query()) : nullptr;
    AL_UNROLL
    for (int i = 0; query && i < Shared::Queries::kSubtiles; ++i)
      ptx::prefetch_to_l2(query + i * 128);
    if (next_ != kDynamic) next_ = uniform(now.next);
    tiles_left_ = uniform(Shared::key_tiles(now)), kv_head_ = now.kv_head();
    key_ = now.key_begin + (tiles_left_ - 1) * Shared::kKeys;
    unmasked_ = Mask::common_range(p_, now, 0, now.rows - 1);
    source_ = Keys(p_, now, now.keys);
    entry_ = source_.look_up(p_, key_ + my_key());
  }

  AL_DEVICE TileRows load_keys(PipelineState<Shared::kStages> at) {
    const RowIndex place = Keys::place(p_, key_ + my_key(), entry_);
    const uint32_t valid = ballot(bool(place));
    const TileRows rows{place, kv_head_};
    const int first = key_ + warp_ * kWarpKeys;
    key_ -= Shared::kKeys;
    if (tiles_left_ > 1) entry_ = source_.look_up(p_, key_ + my_key());
    auto& barriers = shared_.keys_barriers[at.stage];
    await(barriers.empty, at.parity);
    if (lane_id() == 0) {
      shared_.valid[at.stage][warp_] = valid;
      shared_.needs_mask[at.stage][warp_] = ~valid || !unmasked_.holds_all(first, kWarpKeys);
    }
    load(shared_.keys[at.stage], barriers, p_.k, p_.k_map, rows);
    return rows;
  }

  // Two warps serve each consumer.
  AL_DEVICE void load_queries() {
    const int consumer = warp_ / 2, stage = items_ % Shared::kQueryStages;
    const CtaTile now = tile();
    auto& queries = shared_.queries[stage][consumer];
    Barrier& full = shared_.queries_barriers[stage][consumer].full;
    const bool uses_tma = p_.has_q_map && uniform(now.rows) >= (warp_ + 1) * kWaveSize;
    const CtaTile::Query first = now.query(p_, warp_ * kWaveSize);
    const int token = now.first_token + first.token;
    const char* const query = uses_tma ? nullptr : now.query_address(p_, my_query());
    sync_wave();
    await(shared_.queries_barriers[stage][consumer].empty, ~(items_ / Shared::kQueryStages) & 1);
    if (my_query() % SmemTileSw128::kRows == 0) {
      shared_.items[consumer][items_ % Shared::kItems] = shared_.found[items_ % 2];
    }
    if (!uses_tma) {
      gather<kWaveSize>(queries, warp_ % 2, full, query);
    } else if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expecting(full.address(), sizeof queries / 2);
      AL_UNROLL
      for (int subtile = 0; subtile < Shared::Queries::kSubtiles; ++subtile) {
        ptx::tma_load(queries.landing(warp_ % 2 * kWaveSize) + subtile * SmemTileSw128::kBytes,
                      p_.q_map, full.address(), subtile * SmemTileSw128::kColumns, first.head,
                      token);
      }
    }
    ++items_, owes_queries_ = false;
  }

  AL_DEVICE void stop_converter(PipelineState<Shared::kStages> at) {
    (Shared::Keys::kIsWidened ? shared_.keys_barriers : shared_.values_barriers)[at.stage]
        .empty.wait(at.parity);
    if (lane_id() == 0) shared_.is_end[at.stage][warp_] = true;
    shared_.first_landed(at.stage, warp_).arrive_as_warp();
  }

  AL_DEVICE void await(const Barrier& barrier, uint32_t parity) {
    if (pending_ && !uniform(barrier.test(parity))) finish_gather<0>();
    barrier.wait(parity);
  }

  template <class Tile>
  AL_DEVICE void load(Tile& tile, auto& barriers, const Strided<3>& cache,
                      const ptx::TensorMap& map, const TileRows& rows) {
    const auto [place, kv_head] = rows;
    Barrier& landed = Tile::kIsWidened ? barriers.landed[warp_] : barriers.full;
    if (ballot(!place) || !p_.box_rows)
      return gather<kWarpKeys>(tile, warp_, landed, place.in(cache, kv_head));
    const uint32_t barrier = landed.address();
    AL_NO_UNROLL
    for (int row = 0; row < kWarpKeys; row += p_.box_rows) {
      const RowIndex run = shuffle(place, row);
      const uint32_t to = tile.landing(warp_ * kWarpKeys + row);
      if (ptx::elect_one()) {
        if (row == 0)
          ptx::mbarrier_arrive_expecting(barrier,
                                         Tile::kLoadedSubtiles * kWarpKeys * Tile::kRowBytes);
        AL_UNROLL
        for (int subtile = 0; subtile < Tile::kLoadedSubtiles; ++subtile) {
          ptx::tma_load(to + subtile * Tile::kSubtileBytes, map, barrier,
                        subtile * SmemTileSw128::kColumns, run.inner, kv_head, run.outer);
        }
      }
      sync_wave();
    }
    finish_gather<0>();
  }

  // Fills the `share`-th kRows rows. Lane l brings the address of the l-th, or null for zeros.
  template <int kRows, class Tile>
  AL_DEVICE void gather(Tile& tile, int share, Barrier& barrier, const char* address) {
    constexpr int kAtOnce =
        Shared::kHasFp8 ? 2 : kRows / kRowsPerPass;  // passes, as registers allow
    constexpr int kChunks = Tile::kStoredBytes / 16;
    AL_NO_UNROLL
    for (int first = 0; first < kRows; first += kAtOnce * kRowsPerPass) {
      const int my_row = first + lane_id() / kLanesPerRow;
      const uint32_t valid = ballot(address != nullptr) >> my_row;
      Array<const char*, kAtOnce> from;  // all first, since shuffles would queue behind copies
      AL_UNROLL
      for (int pass = 0; pass < kAtOnce; ++pass)
        from[pass] = shuffle(address, my_row + pass * kRowsPerPass) + part() * 16;
      const uint32_t corner = tile.landing(share * kRows) + SmemTileSw128::offset(my_row, part());
      AL_UNROLL
      for (int row = 0; row < kAtOnce * kRowsPerPass; row += kRowsPerPass) {
        const uint32_t to = (corner ^ row % 8 * 16) + row * Tile::kRowBytes;
        AL_UNROLL
        for (int chunk = 0; chunk < kChunks; chunk += kLanesPerRow) {
          if (chunk + kLanesPerRow > kChunks && chunk + part() >= kChunks) continue;
          ptx::copy_16_async(to + chunk / 8 * Tile::kSubtileBytes,
                             from[row / kRowsPerPass] + chunk * 16, valid >> row & 1);
        }
      }
    }
    if (Tile::kIsWidened || (!Shared::kHasFp8 && p_.is_cp_async)) {  // its reader fences
      if (Tile::kIsWidened) finish_gather<0>();  // so that `barrier` stands for these copies alone
      ptx::hold_for_copies(barrier.address());
      return barrier.arrive_as_warp();
    }
    ptx::commit_copies();
    finish_gather<1>();
    pending_ = &barrier;
  }

  template <int kLater>
  AL_DEVICE void finish_gather() {
    if (!pending_) return;
    ptx::wait_for_copies<kLater>();
    ptx::fence_async_proxy();
    pending_->arrive_as_warp();
    pending_ = nullptr;
  }

  const Sm90PrefillParams& p_;
  Shared& shared_;
  const int warp_ = uniform(wave_id() % Shared::kProducerWarps);
  int next_ = -1;
  uint32_t found_ = 0, items_ = 0;  // how many items have been found, and passed to the consumers
  int tiles_left_ = 0, key_ = 0, kv_head_ = 0;
  bool owes_queries_;
  typename Mask::Range unmasked_{};
  Keys source_;
  PendingIndex entry_;          // of this lane's key in the next tile
  Barrier* pending_ = nullptr;  // of a gather, which is finished after the next or before a wait
};

}  // namespace aiter_like
