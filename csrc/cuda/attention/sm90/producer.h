// The producer warpgroup of Hopper's prefill. One warp's chain of instructions would take longer
// than a tile's products, so each of its four has a job of its own:
//
//   schedule  finds the next work item, and loads its queries
//   locate    walks through the item's tiles of keys, and looks up their pages
//   load      the keys of each located tile
//   load      its values
//
// TMA takes a block of 32 rows if they lie in long enough runs, and all or none of them exist. Any
// other block is gathered with cp.async, which writes zeros where unused cache might hold NaN.
#pragma once

#include <ptx/words.h>

#include "attention/sm90/shared.h"
#include "kernels/attention/common/segments.h"
#include "kernels/attention/common/tile_scheduler.h"

namespace aiter_like {

template <class Policy, class Shared>
class Sm90PrefillProducer {
 public:
  AL_USE_POLICY(Policy);

  AL_DEVICE Sm90PrefillProducer(const Sm90PrefillParams& p, Shared& shared)
      : p_(p), shared_(shared) {}

  AL_DEVICE void run() {
    const int warp = uniform(wave_id() % 4);
    if (warp == 0) {
      schedule();
    } else if (warp == 1) {
      locate();
    } else if (warp == 2) {
      load<true>(shared_.keys, shared_.keys_barriers, p_.k, p_.keys);
    } else {
      load<false>(shared_.values, shared_.values_barriers, p_.v, p_.values);
    }
  }

 private:
  using LocatedTile = typename Shared::LocatedTile;
  using Queries = typename Shared::Queries;
  static constexpr int kKeys = Shared::kKeys, kBlocks = Shared::kBlocks;
  static constexpr bool kIsInvariant = Policy::kFeatures & kInvariant;

  // A ring's producer starts a lap early, which finds every stage free.
  template <int kStages>
  static AL_DEVICE PipelineState<kStages> first_lap() {
    return {.parity = 1};
  }

  // A block whose first item is empty has no others. To the other warps, each of an item's
  // segments is an item.
  AL_DEVICE void schedule() {
    auto at = first_lap<Shared::kQueryStages>();
    PipelineState<Shared::kItems> slot;
    int resume_at = -1;
    for (int next = blockIdx.x, count = 0;; ++count, slot.advance()) {
      if (lane_id() == 0) {
        ScaledItem item =
            resume_at < 0 ? find_item(next) : shared_.items[Shared::kItems * kIsInvariant];
        if constexpr (kIsInvariant) {
          shared_.items[Shared::kItems] = item;
          item = segment_at(p_, item, resume_at < 0 ? item.key_begin : resume_at);
        }
        shared_.items[slot.stage] = item;
      }
      shared_.item_found.arrive_as_warp();
      const CtaTile tile = CtaTile::of(p_, shared_.items[slot.stage], 1);
      const bool is_end = uniform(tile.tokens) == 0;
      if constexpr (Shared::kHasOptions) {
        if (!is_end) find_options(tile, shared_.options[count % Shared::kOptionStages]);
      }
      AL_NO_UNROLL
      for (int i = 0; i < Shared::kQueryTiles; ++i, at.advance()) load_queries(tile, i, at);
      if (is_end) return;
      if (next != kDynamic) next = uniform(tile.next);
      if (kIsInvariant) resume_at = tile.is_continued ? tile.key_end : -1;
      shared_.item_wanted.wait(count % 2);
    }
  }

  AL_DEVICE void find_options(const CtaTile& tile, typename Shared::ItemOptions& options) const {
    typename Shared::RowOptions found;  // a block without rows repeats the one before
    AL_NO_UNROLL
    for (int first = 0; first < Shared::kQueryTiles * Queries::kRows; first += kBlockRows) {
      const int row = first + lane_id();
      if (first == 0 || first < uniform(tile.rows)) {
        found = {Mask::range(p_, tile, row),
                 Mask::has_list(p_) ? uint32_t(Mask::words(p_, tile, row) - p_.lists.words) : 0,
                 ScoreMod::has_alibi(p_) ? ScoreMod::alibi_slope(p_, tile, row) : 0,
                 ScoreMod::has_bias(p_) ? ScoreMod::bias_row(p_, tile, row) : nullptr};
      }
      options[row] = found;
    }
  }

  AL_DEVICE ScaledItem find_item(int index) const {
    const int work_tiles = p_.schedule.summary->work_tiles;
    const bool is_dynamic = index == kDynamic;
    if (is_dynamic) {
      index = take_dynamic_item(p_);
      const int later = index + gridDim.x;  // is taken about an item from now
      if (index >= 0 && later < work_tiles) ptx::prefetch_to_l2(p_.schedule.items + later);
    }
    const WorkItem item = index < 0 ? WorkItem{} : p_.schedule.items[index];
    const bool is_early =
        (!is_dynamic && item.next != kDynamic) ||
        (index + 2 * int(gridDim.x) < work_tiles && item.key_end - item.key_begin <= 4 * kKeys);
    return {item, p_.score_scale.of(item), p_.value_scale.of(item), is_early};
  }

  AL_DEVICE void load_queries(const CtaTile& tile, int index,
                              PipelineState<Shared::kQueryStages> at) {
    Queries& queries = shared_.queries[at.stage];
    TileBarriers& barriers = shared_.queries_barriers[at.stage];
    Barrier& landed = Shared::kConvertsQueries ? barriers.landed : barriers.full;
    const int first = index * Queries::kRows, rows = uniform(tile.rows);
    if (Shared::kQueryStages < 4 && first < rows && !uniform(barriers.empty.test(at.parity)))
      prefetch_queries(tile, first);
    if (!p_.queries.box_rows && index + 1 < Shared::kQueryTiles)
      prefetch_queries(tile, first + Queries::kRows);
    barriers.empty.wait(at.parity);
    // Rows that do not exist are zeros, or they could upset a warp's speculation. An invariant call
    // has none, so they may be other requests' queries, or whatever the stage held.
    const bool needs_zeros = !kIsInvariant || !p_.is_invariant;
    const int skew = Shared::skew(p_.k, p_.keys, tile.kv_head());
    bool has_gathered = false;
    AL_NO_UNROLL
    for (int row = 0; row < Queries::kRows && rows > 0; row += kBlockRows) {
      const int left = rows - first - row;
      if (left <= 0 && !needs_zeros) break;
      if (!p_.queries.box_rows || (left > 0 && left < kBlockRows && needs_zeros)) {
        list_rows(queries, row, tile.query_address(p_, first + row + lane_id()));
        gather(queries, row, p_.queries, skew, false);
        has_gathered = true;
        continue;
      }
      const auto [token, head] = tile.query(p_, first + row);
      if (ptx::elect_one()) {
        ptx::mbarrier_expect(landed.address(), sizeof queries / Queries::kRows * kBlockRows);
        AL_UNROLL
        for (int subtile = 0; subtile < Queries::kSubtiles; ++subtile) {
          ptx::tma_load(queries.landing(row) + subtile * Queries::kSubtileBytes, p_.queries.map,
                        landed.address(), subtile * SmemTileSw128::kColumns - 8 * skew, head,
                        left > 0 ? tile.first_token + token : p_.requests.tokens);
        }
      }
    }
    if (has_gathered) finish_gather();
    ptx::mbarrier_arrive(landed.address());
  }

  // For queries whose load must wait for a stage, or for a gather before it.
  AL_DEVICE void prefetch_queries(const CtaTile& tile, int first) const {
    AL_NO_UNROLL
    for (int row = first; row < first + Queries::kRows; row += kBlockRows) {
      const char* const query = tile.query_address(p_, row + lane_id());
      AL_UNROLL
      for (int i = 0; i < Queries::kSubtiles; ++i) {
        if (query && i * 8 < p_.queries.chunks) ptx::prefetch_to_l2(query + i * 128);
      }
    }
  }

  // An item with no keys still has one tile, all hidden.
  AL_DEVICE void locate() {
    // Finding an item takes a chain of slow loads. Any sooner, a block might take one that another
    // would be free for first.
    constexpr int kTilesToFindItem = 5 - Shared::kKeyStages;
    auto at = first_lap<Shared::kLocatedTiles>();
    PipelineState<Shared::kItems> slot;
    for (int count = 0;; ++count, slot.advance()) {
      shared_.item_found.wait(count % 2);
      const CtaTile tile = CtaTile::of(p_, shared_.items[slot.stage], 1);
      const bool is_early = shared_.items[slot.stage].is_early;
      if (uniform(tile.tokens) == 0) break;
      if (uniform(is_early)) shared_.item_wanted.arrive_as_warp();
      const Keys source(p_, tile, tile.keys);
      const auto unmasked = Mask::common_range(p_, tile, 0, tile.rows - 1);
      const int tiles = uniform(max(ceil_div(tile.key_end - tile.key_begin, kKeys), 1));
      for (int left = tiles; left > 0; --left, at.advance()) {
        const int point = tile.key_begin + (left - 1) * kKeys, block = lane_id() % kBlocks;
        const KeyRun run = Mask::run(p_, tile, point + block * kBlockRows);
        const auto key_of = [&](int row) {
          return Mask::kIsCustom ? shuffle(run.first, row / kBlockRows) + row % kBlockRows
                                 : point + row;
        };
        LocatedTile& located = shared_.located[at.stage];
        const uint32_t valid = find_places(source, key_of, located, at);
        const bool is_cut = ~valid || !unmasked.holds_all(run.first, kBlockRows);
        const bool wants_item = !is_early && left == min(tiles, kTilesToFindItem);
        // An item's first tile shares its room for a bias with the results of the item before.
        const bool is_run =
            Shared::kHasOptions && !Shared::kLacksRegisters && !Mask::has_list(p_) && left < tiles;
        const bool follows = is_run && left < tiles - 1;
        const uint32_t flags =
            (is_run && left > 1 ? KeyTile::kIsFollowed : 0) | (follows ? KeyTile::kFollows : 0) |
            (ballot(is_cut)                ? KeyTile::kIsCut
             : follows && p_.has_only_bias ? KeyTile::kIsOnlyBiased
                                           : 0) |
            (Mask::kIsCustom && ballot(run.is_partial) ? KeyTile::kIsPartial : 0) |
            (ScoreMod::is_active(p_) ? KeyTile::kIsModified : 0) |
            (left == 1 ? KeyTile::kIsLast : 0) | (wants_item ? KeyTile::kWantsItem : 0);
        if (lane_id() < kBlocks) located.blocks[block] = {run.first, valid};
        if (lane_id() == 0)
          located.flags = flags, located.at = point, located.kv_head = tile.kv_head();
        ptx::mbarrier_arrive(shared_.located_barriers[at.stage].full.address());
      }
    }
    shared_.located_barriers[at.stage].empty.wait(at.parity);
    if (lane_id() == 0) shared_.located[at.stage].flags = KeyTile::kIsEnd;
    ptx::mbarrier_arrive(shared_.located_barriers[at.stage].full.address());
  }

  // If the first and last key of each box exist, all do, and one lookup for each lane is enough.
  // Returns a bit for each key that exists in this lane's block.
  AL_DEVICE uint32_t find_places(const Keys& source, auto key_of, LocatedTile& located,
                                 PipelineState<Shared::kLocatedTiles> at) const {
    const Barrier& empty = shared_.located_barriers[at.stage].empty;
    uint32_t valid = ~0u;
    if (const int box_rows = p_.keys.box_rows) {
      const int row = min((lane_id() + 1) / 2 * box_rows - lane_id() % 2, kKeys - 1);
      const int key = key_of(row);
      const RowIndex place = Keys::place(p_, key, source.look_up(p_, key));
      if (!ballot(!place)) {
        empty.wait(at.parity);
        if (row % 2 == 0) located.places[row] = place;
        return valid;
      }
    }
    Array<PendingIndex, kBlocks> entries;
    AL_UNROLL
    for (int i = 0; i < kBlocks; ++i)
      entries[i] = source.look_up(p_, key_of(i * kBlockRows + lane_id()));
    empty.wait(at.parity);
    AL_UNROLL
    for (int i = 0; i < kBlocks; ++i) {
      const int row = i * kBlockRows + lane_id();
      const RowIndex place = located.places[row] = Keys::place(p_, key_of(row), entries[i]);
      const uint32_t exists = ballot(bool(place));
      if (lane_id() % kBlocks == i) valid = exists;
    }
    return valid;
  }

  // A consumer's step takes a tile's keys, and the values of the tile before. So the first step has
  // no values, and the last no keys.
  template <bool kIsKeys, class Tile>
  AL_DEVICE void load(Tile* tiles, TileBarriers* all_barriers, const Strided<3>& cache,
                      const RowSource& source) {
    PipelineState<Shared::kLocatedTiles> from;
    auto at = first_lap<kIsKeys ? Shared::kKeyStages : Shared::kValueStages>();
    const auto landed_at = [&](int stage) -> Barrier& {
      return Tile::kIsWidened ? all_barriers[stage].landed : all_barriers[stage].full;
    };
    if (!kIsKeys) landed_at(0).arrive_as_warp(), at.advance();
    for (;; at.advance(), from.advance()) {
      Barrier& landed = landed_at(at.stage);
      const LocatedTile& located = shared_.located[from.stage];
      shared_.located_barriers[from.stage].full.wait(from.parity);
      const KeyTile keys = located;
      const bool is_end = uniform(keys.flags & KeyTile::kIsEnd);
      if (is_end && !kIsKeys && !Shared::kHasFp8Queries) return;
      const uint32_t valid = located.blocks[lane_id() % kBlocks].valid;
      const uint32_t gathered =
          ballot(lane_id() < kBlocks && (!source.box_rows || (valid && ~valid)));
      all_barriers[at.stage].empty.wait(at.parity);
      if (kIsKeys && lane_id() == 0) shared_.key_tiles[at.stage] = keys;
      if (Shared::kHasFp8Queries && !kIsKeys && lane_id() == 0)
        shared_.value_flags[at.stage] = keys.flags;
      if (is_end) return landed.arrive_as_warp();

      const int skew = Shared::skew(cache, source, located.kv_head);
      if (source.box_rows) copy_boxes(tiles[at.stage], source, skew, located, gathered, landed);
      if constexpr (Shared::kHasNvfp4) {
        if (Format::is_nvfp4(p_)) copy_scales<kIsKeys>(at.stage, source, located, gathered, landed);
      }
      if (gathered) {
        const char* const head = cache.at(0, 0, located.kv_head);
        Array<RowIndex, kBlocks> places;  // all first, so that their chains overlap
        AL_UNROLL
        for (int i = 0; i < kBlocks; ++i) places[i] = located.places[i * kBlockRows + lane_id()];
        AL_UNROLL
        for (int i = 0; i < kBlocks; ++i) {
          const int64_t offset = cache.at(places[i].outer, places[i].inner, 0) - cache.data;
          if (gathered >> i & 1)
            list_rows(tiles[at.stage], i * kBlockRows, places[i] ? head + offset : nullptr);
        }
        const bool is_whole =
            !ballot(~valid) && source.chunks == Tile::kLoadedSubtiles * kLanesPerRow;
        AL_NO_UNROLL
        for (int i = 0; i < kBlocks; ++i) {
          if (gathered >> i & 1) gather(tiles[at.stage], i * kBlockRows, source, skew, is_whole);
        }
        // Without TMA this warp has no time to wait, so the consumers fence.
        Tile::kIsWidened || !source.box_rows ? ptx::hold_for_copies(landed.address())
                                             : finish_gather();
      }
      landed.arrive_as_warp();
      ptx::mbarrier_arrive(shared_.located_barriers[from.stage].empty.address());
      ptx::mbarrier_arrive(shared_.item_wanted.address(),
                           kIsKeys && lane_id() == 0 && keys.flags & KeyTile::kWantsItem);
    }
  }

  template <bool kIsKeys>
  AL_DEVICE void copy_scales(int stage, const RowSource& source, const LocatedTile& located,
                             uint32_t gathered, Barrier& landed) const {
    auto& scales = shared_.scales[kIsKeys ? stage : Shared::kKeyStages + stage];
    AL_NO_UNROLL
    for (int row = lane_id(); row < kKeys; row += kBlockRows) {
      const int in_box = gathered >> row / kBlockRows & 1 ? 0 : row & (source.box_rows - 1);
      RowIndex place = located.places[row - in_box];
      place.inner += in_box;
      const char* const from = place.in(kIsKeys ? p_.k_scales : p_.v_scales, located.kv_head);
      AL_UNROLL
      for (int i = 0; i < Shared::Keys::kSubtiles; ++i)
        ptx::copy_4_async(ptx::shared_address(&scales[i][row]), from + 4 * i,
                          from && 2 * i < source.chunks);
    }
    ptx::hold_for_copies(landed.address());
  }

  // A box whose keys do not exist lies outside the tensor, and arrives as zeros.
  template <class Tile>
  static AL_DEVICE void copy_boxes(Tile& tile, const RowSource& source, int skew,
                                   const LocatedTile& located, uint32_t gathered, Barrier& landed) {
    constexpr int kBlockBytes = Tile::kLoadedSubtiles * kBlockRows * Tile::kRowBytes;
    if (!ptx::elect_one()) return;
    const int kv_head = located.kv_head;
    ptx::mbarrier_expect(landed.address(), (kBlocks - count_lanes(gathered)) * kBlockBytes);
    AL_NO_UNROLL
    for (int row = 0; row < kBlockRows; row += source.box_rows) {
      Array<RowIndex, kBlocks> places;  // all first: loads would queue behind copies
      AL_UNROLL
      for (int i = 0; i < kBlocks; ++i) places[i] = located.places[i * kBlockRows + row];
      AL_UNROLL
      for (int i = 0; i < kBlocks; ++i) {
        if (gathered >> i & 1) continue;
        AL_UNROLL
        for (int subtile = 0; subtile < Tile::kLoadedSubtiles; ++subtile) {
          ptx::tma_load(tile.landing(i * kBlockRows + row) + subtile * Tile::kSubtileBytes,
                        source.map, landed.address(), subtile * SmemTileSw128::kColumns - 8 * skew,
                        places[i].inner, kv_head, places[i].outer);
        }
      }
    }
  }

  static constexpr int kLanesPerRow = 8, kAtOnce = kWaveSize / kLanesPerRow;
  static constexpr int kPasses = kBlockRows / kAtOnce;
  using Addresses = Array<const char*, kPasses>;

  // For the block from row `first` on, lane l brings the address of the l-th, or null for zeros.
  // They change lanes in the block itself, which takes fewer instructions than shuffles.
  template <class Tile>
  static AL_DEVICE void list_rows(Tile& tile, int first, const char* address) {
    const uint32_t lane = Shared::kHasNvfp4 ? ptx::opaque(threadIdx.x) % kWaveSize : lane_id();
    char* const table = tile.bytes + Tile::kLandingOffset + first * Tile::kRowBytes;
    reinterpret_cast<Addresses*>(table)[lane % kAtOnce][lane / kAtOnce] = address;
  }

  // Fills such a block. If it `is_whole`, no part of it is zeros.
  template <class Tile>
  static AL_DEVICE void gather(Tile& tile, int first, const RowSource& source, int skew,
                               bool is_whole) {
    const uint32_t lane = Shared::kHasNvfp4 ? ptx::opaque(threadIdx.x) % kWaveSize : lane_id();
    const int my_row = lane / kLanesPerRow, part = lane % kLanesPerRow;
    sync_wave();
    Array<Array<uint32_t, 4>, kPasses / 2> words;
    AL_UNROLL
    for (int i = 0; i < kPasses / 2; ++i)
      words[i] = ptx::load_shared(tile.landing(first) + my_row * sizeof(Addresses) + i * 16);
    const Addresses from = bit_cast<Addresses>(words);
    sync_wave();
    const uint32_t corner = tile.landing(first) + SmemTileSw128::offset(my_row, part);
    const auto copy = [&](int subtile, bool exists) {
      const bool is_inside =
          uint32_t(subtile * kLanesPerRow + part - skew) < uint32_t(source.chunks);
      AL_UNROLL
      for (int row = 0; row < kBlockRows; row += kAtOnce) {
        ptx::copy_16_async(
            (corner ^ row % 8 * 16) + row * Tile::kRowBytes + subtile * Tile::kSubtileBytes,
            from[row / kAtOnce] + (part - skew) * 16 + subtile * Tile::kRowBytes,
            exists || (is_inside && from[row / kAtOnce]));
      }
    };
    constexpr int kUnrolled = Tile::kLoadedSubtiles > 4 ? 2 : Tile::kLoadedSubtiles;
    if (is_whole) {
      AL_NO_UNROLL
      for (int subtile = 0; subtile < Tile::kLoadedSubtiles; subtile += kUnrolled) {
        AL_UNROLL
        for (int i = 0; i < kUnrolled; ++i) copy(subtile + i, true);
      }
    } else {
      AL_NO_UNROLL
      for (int subtile = 0; subtile < Tile::kLoadedSubtiles; ++subtile) copy(subtile, false);
    }
  }

  static AL_DEVICE void finish_gather() {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    ptx::fence_async_proxy();
  }

  const Sm90PrefillParams& p_;
  Shared& shared_;
};

}  // namespace aiter_like
