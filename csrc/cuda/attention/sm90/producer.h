// The shared memory of Hopper's prefill, and the producer warpgroup that fills it.
//
// Each of its warps brings a quarter of a tile's rows. If they all exist and lie in long enough
// runs, TMA takes them. Otherwise the warp gathers them with cp.async, which serves small pages,
// fp8 and odd groups, and writes zeros where unused cache might hold NaN.
#pragma once

#include <ptx/tma.h>

#include "kernels/attention/common/policy.h"
#include "kernels/attention/common/tile_scheduler.h"
#include "params/attention.h"
#include "sm90/pipeline.h"

namespace aiter_like {

struct Sm90PrefillParams : AttentionParams {
  int box_rows;  // that one copy takes; 0 if TMA cannot be used
  ptx::TensorMap k_map, v_map;
  bool is_cp_async;  // 16-bit rows without TMA: consumers fence, so the producer need not wait
  bool has_q_map;
  ptx::TensorMap q_map;  // a box is a producer warp's 32 rows
};

// A tile as subtiles of 64 columns, one after another.
template <int kRows, int kColumns>
struct alignas(1024) SwizzledTile {
  static constexpr int kSubtiles = kColumns / SmemTileSw128::kColumns;
  static constexpr uint32_t kSubtileBytes = kRows * SmemTileSw128::kRowBytes;

  char bytes[kSubtiles * kSubtileBytes];

  AL_DEVICE uint32_t address() const { return ptx::shared_address(this); }
  AL_DEVICE Descriptor descriptor() const { return {address() >> 4 | kSubtileBytes >> 4 << 16}; }

  // Where the `step`-th 16 columns start.
  static AL_DEVICE constexpr uint32_t step_offset(int step) {
    return step / 4 * kSubtileBytes + step % 4 * 32;
  }
};

// One without tokens is the end.
struct ScaledItem : WorkItem {
  float score_scale, value_scale;
};

struct Sm90PrefillShared {
  static constexpr int kKeyDim = AL_KEY_DIM, kValueDim = AL_VALUE_DIM;
  static constexpr int kKeys = kValueDim > 128 ? 64 : 128, kStages = 2, kItems = 4;
  static constexpr int kQueryStages = kKeyDim > 128 ? 1 : 2;
  static constexpr int kConsumers = 2, kProducerWarps = 4, kWarpKeys = kKeys / kProducerWarps;
  using Queries = SwizzledTile<SmemTileSw128::kRows, kKeyDim>;
  using Keys = SwizzledTile<kKeys, kKeyDim>;
  using Values = SwizzledTile<kKeys, kValueDim>;

  Queries queries[kQueryStages][kConsumers];
  Keys keys[kStages];
  Values values[kStages];
  SmemTileSw128 results[kConsumers];
  ScaledItem found[2];                      // among the producer's warps
  ScaledItem items[kConsumers][kItems];     // each comes with its queries
  uint32_t valid[kStages][kProducerWarps];  // a bit for each key
  alignas(4) bool needs_mask[kStages][kProducerWarps];
  StageBarriers queries_barriers[kQueryStages][kConsumers], keys_barriers[kStages],
      values_barriers[kStages];

  // An item with no keys still has one tile, all hidden.
  static AL_DEVICE int key_tiles(const WorkItem& item) {
    return max(ceil_div(item.key_end - item.key_begin, kKeys), 1);
  }
};

template <class Policy>
class Sm90PrefillProducer {
 public:
  AL_USE_POLICY(Policy);
  using Shared = Sm90PrefillShared;
  static constexpr int kNamedBarrier = 1;

  AL_DEVICE Sm90PrefillProducer(const Sm90PrefillParams& p, Shared& shared)
      : p_(p), shared_(shared) {}

  // A tile's keys go with the values of the tile before, as the consumers use them.
  AL_DEVICE void run() {
    PipelineState<Shared::kStages> state{.parity = 1},
        previous;  // a lap early, which finds every stage free
    TileRows keys, values;
    find_item(blockIdx.x);
    for (begin_item(); tiles_left_ > 0 || values.kv_head >= 0; previous = state, state.advance()) {
      keys = tiles_left_ > 0 ? load_keys(state) : TileRows{};
      if (values.kv_head >= 0) {
        StageBarriers& barriers = shared_.values_barriers[previous.stage];
        await(barriers.empty, previous.parity);
        load(shared_.values[previous.stage], barriers.full, p_.v, p_.v_map, values);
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
  }

 private:
  static constexpr int kWarpKeys = Shared::kWarpKeys, kLanesPerRow = 8;
  static constexpr int kRowsPerPass = kWaveSize / kLanesPerRow;

  // Of a tile's keys or values. A lane has the place of one.
  struct TileRows {
    RowIndex place;
    int kv_head = -1;  // if there is no tile
    bool is_whole = false;
  };

  // A gather that is on its way, unless `is_cp_async`. It is finished when the next is started, or
  // the warp must wait.
  struct Gather {
    Barrier* full = nullptr;
    char* rows;
    int fp8_columns;  // still to be widened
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
    for (int i = 0; query && i < Shared::kKeyDim / 64; ++i) ptx::prefetch_to_l2(query + i * 128);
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
    const TileRows rows{place, kv_head_, valid == ~0u};
    const int first = key_ + warp_ * kWarpKeys;
    key_ -= Shared::kKeys;
    if (tiles_left_ > 1) entry_ = source_.look_up(p_, key_ + my_key());
    StageBarriers& barriers = shared_.keys_barriers[at.stage];
    await(barriers.empty, at.parity);
    if (lane_id() == 0) {
      shared_.valid[at.stage][warp_] = valid;
      shared_.needs_mask[at.stage][warp_] =
          !rows.is_whole || !unmasked_.holds_all(first, kWarpKeys);
    }
    load(shared_.keys[at.stage], barriers.full, p_.k, p_.k_map, rows);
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
      gather<kWaveSize>(queries, warp_ % 2, full, query, false);
    } else if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expecting(full.address(), sizeof queries / 2);
      AL_UNROLL
      for (int subtile = 0; subtile < Shared::Queries::kSubtiles; ++subtile) {
        ptx::tma_load(queries.address() + (2 * subtile + warp_ % 2) * SmemTileSw128::kBytes / 2,
                      p_.q_map, full.address(), subtile * SmemTileSw128::kColumns, first.head,
                      token);
      }
    }
    ++items_, owes_queries_ = false;
  }

  AL_DEVICE void await(const Barrier& barrier, uint32_t parity) {
    if (pending_.full && !uniform(barrier.test(parity))) finish_gather<0>();
    barrier.wait(parity);
  }

  template <class Tile>
  AL_DEVICE void load(Tile& tile, Barrier& full, const Strided<3>& cache, const ptx::TensorMap& map,
                      const TileRows& rows) {
    const auto [place, kv_head, is_whole] = rows;
    if (!is_whole || !p_.box_rows) {
      return gather<kWarpKeys>(tile, warp_, full, place.in(cache, kv_head),
                               Format::is_fp8(cache.dtype));
    }
    AL_NO_UNROLL
    for (int row = 0; row < kWarpKeys; row += p_.box_rows) {
      const RowIndex run = shuffle(place, row);
      const uint32_t to = tile.address() + (warp_ * kWarpKeys + row) * SmemTileSw128::kRowBytes;
      if (ptx::elect_one()) {
        if (row == 0) {
          ptx::mbarrier_arrive_expecting(full.address(), sizeof tile / Shared::kProducerWarps);
        }
        AL_UNROLL
        for (int subtile = 0; subtile < Tile::kSubtiles; ++subtile) {
          ptx::tma_load(to + subtile * Tile::kSubtileBytes, map, full.address(),
                        subtile * SmemTileSw128::kColumns, run.inner, kv_head, run.outer);
        }
      }
      sync_wave();
    }
    finish_gather<0>();
  }

  // 16 fp8 values wait in one half of the 32 bytes that they will fill: the half that lets 8 lanes
  // cover all banks.
  static AL_DEVICE uint32_t fp8_offset(int row, int chunk, int half) {
    return chunk / 4 * Shared::Keys::kSubtileBytes +
           SmemTileSw128::offset(row, chunk % 4 * 2 + half);
  }

  template <int kRows, class Tile, bool kIsFp8>
  static AL_DEVICE void start_gather(uint32_t rows, const char* address) {
    constexpr int kPasses = kRows / kRowsPerPass, kChunks = Tile::kSubtiles * (kIsFp8 ? 4 : 8);
    const int my_row = lane_id() / kLanesPerRow;
    const uint32_t valid = ballot(address != nullptr) >> my_row;
    Array<const char*, kPasses> from;  // all first, since shuffles would queue behind copies
    AL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      from[pass] = shuffle(address, my_row + pass * kRowsPerPass) + part() * 16;
    }
    const uint32_t corner = rows + (kIsFp8 ? fp8_offset(my_row, part(), part() / 4)
                                           : SmemTileSw128::offset(my_row, part()));
    AL_UNROLL
    for (int row = 0; row < kRows; row += kRowsPerPass) {
      const uint32_t to = (corner ^ row % 8 * 16) + row * SmemTileSw128::kRowBytes;
      AL_UNROLL
      for (int chunk = 0; chunk < kChunks; chunk += kLanesPerRow) {
        if (chunk + kLanesPerRow > kChunks && chunk + part() >= kChunks) continue;
        ptx::copy_16_async(to + chunk / (kIsFp8 ? 4 : 8) * Tile::kSubtileBytes,
                           from[row / kRowsPerPass] + chunk * 16, valid >> row & 1);
      }
    }
  }

  // Fills the `share`-th kRows rows. Lane l brings the address of the l-th, or null for zeros.
  template <int kRows, class Tile>
  AL_DEVICE void gather(Tile& tile, int share, Barrier& full, const char* address, bool is_fp8) {
    constexpr int kColumns = Tile::kSubtiles * SmemTileSw128::kColumns;
    char* const rows = tile.bytes + share * kRows * SmemTileSw128::kRowBytes;
    const uint32_t to = ptx::shared_address(rows);
    is_fp8 ? start_gather<kRows, Tile, true>(to, address)
           : start_gather<kRows, Tile, false>(to, address);
    if (p_.is_cp_async) {
      ptx::hold_for_copies(full.address());
      return full.arrive_as_warp();
    }
    ptx::commit_copies();
    finish_gather<1>();
    pending_ = {&full, rows, is_fp8 ? kColumns : 0};
  }

  template <int kLater>
  AL_DEVICE void finish_gather() {
    if (!pending_.full) return;
    ptx::wait_for_copies<kLater>();
    AL_NO_UNROLL
    for (int first_chunk = 0; first_chunk < pending_.fp8_columns / 16;
         first_chunk += kLanesPerRow) {
      AL_NO_UNROLL
      for (int first = 0; first < kWarpKeys; first += kRowsPerPass) {
        const int row = first + lane_id() / kLanesPerRow, chunk = first_chunk + part();
        sync_wave();
        if (chunk >= pending_.fp8_columns / 16) continue;
        const auto half = [&](int which) {
          return reinterpret_cast<X*>(pending_.rows + fp8_offset(row, chunk, which));
        };
        store_widened(half(0), half(1), *reinterpret_cast<Packed<fp8, 16>*>(half(part() / 4)),
                      p_.k.dtype);
      }
    }
    ptx::fence_async_proxy();
    pending_.full->arrive_as_warp();
    pending_.full = nullptr;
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
  PendingIndex entry_;  // of this lane's key in the next tile
  Gather pending_{};
};

}  // namespace aiter_like
