// MLA for 64 rows: TiledMLA's products, with a loader that spends fewer vector instructions. Those
// are what limits an fp8 cache.
//
// Finding a row takes more instructions than copying it. So each of kBatch threads finds one row,
// and lists its addresses in LDS for the lanes that copy it. A turn copies kTiles tiles, so that
// enough codes are in flight to cover the wait for memory.
#pragma once

#include "copies.h"
#include "kernels/mla/tiled.h"
#include "mla_field.h"

namespace aiter_like {

template <class X, class Keys, int kTiles>
struct ListedMLA {
  using Params = typename Keys::Params;
  using Tiled = TiledMLA<X, Keys, 4, 2, 1, WaveMatrix<X, 4>>;
  using Wave = typename Tiled::Wave;

  static constexpr MLATile kTile = Tiled::kTile;
  static constexpr int kThreads = Tiled::kThreads, kKeys = Tiled::kKeys;
  static constexpr int kTurn = kTiles * kKeys, kLanes = kThreads / kTurn, kBatch = 256;

  // A row that does not exist has no latent part.
  struct Addresses {
    uint64_t latent, scales, rope;
  };

  struct Shared {
    typename Tiled::Shared tiles[kTiles];
    Addresses list[kBatch];
  };

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<ListedMLA>({p.schedule.shape.blocks()}, p, stream);
  }

  // A lane's share of one row, on its way to LDS.
  struct Staged {
    ListedField<X, kLanes, kMLAMaxLatent, true> latent;
    ListedField<X, kLanes, kMLAMaxRope, false> rope;
    bool exists = false;

    AL_DEVICE explicit Staged(const RowSource& from) : latent(from.latent), rope(from.rope) {}

    static AL_DEVICE int row() { return threadIdx.x / kLanes; }

    // A rope part has one scale for all rows.
    AL_DEVICE void fetch(const RowSource& from, const Addresses& at) {
      exists = at.latent != 0;
      if (!exists) return;
      latent.fetch(in_memory(at.latent), in_memory(at.scales));
      rope.fetch(in_memory(at.rope), from.rope.scales.data);
    }

    AL_DEVICE void commit(const RowSource& from, Shared& shared) {
      auto& tile = shared.tiles[row() / kKeys];
      X* const to = tile.tile[row() % kKeys];
      if (!exists) latent.clear(), rope.clear();
      latent.commit(to);
      rope.commit(to + from.latent.width);
      if (threadIdx.x % kLanes == 0) tile.exists[row() % kKeys] = exists;
    }
  };

  // Without this the compiler would use flat loads, which every wait for LDS waits for too.
  static AL_DEVICE const char* in_memory(uint64_t address) {
    return (const char*)(const char __attribute__((address_space(1)))*)address;
  }

  static AL_DEVICE Addresses addresses_of(const RowSource& from, Place place) {
    if (!place) return {};
    return {uint64_t(from.latent.data.at(place.outer, place.inner)),
            uint64_t(from.latent.scales.at(place.outer, place.inner, 0)),
            uint64_t(from.rope.data.at(place.outer, place.inner))};
  }

  // The rows of an item that come from one source: first its queries, and then each cache's keys.
  struct Stretch {
    int source, begin, end;

    AL_DEVICE bool is_queries() const { return source == Params::kQueries; }

    AL_DEVICE Stretch following(const Params& p, const Tile& tile) const {
      const int first = is_queries() ? tile.key_begin : end, from = Keys::source(p, first);
      return {from, first, min(tile.key_end, Keys::source_end(p, from))};
    }
  };

  // Each of the first kBatch threads finds one row of the batch with which `rows` begins.
  struct Finder {
    Keys keys;
    PendingIndex entry{};

    static AL_DEVICE bool is_idle() { return uniform(wave_id()) >= kBatch / kWaveSize; }

    AL_DEVICE void list(const Params& p, Shared& shared, const Tile& tile, const Stretch& rows) {
      if (is_idle() || rows.begin >= rows.end) return;
      const int row = rows.begin + threadIdx.x;
      const Place place = rows.is_queries() ? query_place(tile, p.requests.heads, row)
                                            : keys.place(p, rows.source, row, entry);
      shared.list[threadIdx.x] = addresses_of(p.sources[rows.source], place);
    }

    // Asks for the entries of the batch after, which may be of the next source.
    AL_DEVICE void look_ahead(const Params& p, const Tile& tile, Stretch rows) {
      if (is_idle()) return;
      rows.begin += kBatch;
      if (rows.begin >= rows.end) rows = rows.following(p, tile);
      entry = keys.find(p, rows.source, rows.begin + threadIdx.x).load();
    }
  };

  // Each turn fetches the rows from `next` on, and calls `use` for each tile of those before.
  static AL_DEVICE void walk(const Params& p, Shared& shared, const Tile& tile, Finder& finder,
                             const Stretch& rows, auto use) {
    const auto [source, begin, end] = rows;
    Staged staged(p.sources[source]);
    finder.list(p, shared, tile, rows);
    sync_block();
    for (int next = begin; next == begin || next < end + kTurn; next += kTurn) {
      const Span loading;
      const int in_batch = unsigned(next - begin) % kBatch;
      const Addresses at = shared.list[in_batch + Staged::row()];
      sync_block();
      settle_loads();
      if (next > begin) staged.commit(p.sources[source], shared);
      if (in_batch == kBatch - kTurn) finder.list(p, shared, tile, {source, next + kTurn, end});
      if (next < end) {
        staged.fetch(p.sources[source], at);
        if (in_batch == 0) finder.look_ahead(p, tile, {source, next, end});
      }
      if (next == begin) continue;
      sync_block();
      loading.end(p.profiler, Profiler::kLoad, threadIdx.x == 0);

      const Span computing;
      AL_NO_UNROLL
      for (int t = 0; t < kTiles; ++t) use(shared.tiles[t], next - kTurn + t * kKeys);
      computing.end(p.profiler, Profiler::kCompute, threadIdx.x == 0);
    }
  }

  static AL_DEVICE void process(const Params& p, Shared& shared, const Tile& tile) {
    const int width = p.sources[0].latent.width + p.sources[0].rope.width;
    Finder finder{Keys(p, tile)};
    Wave wave;
    wave.visible_end[0] = tile.visible_end(p.requests, wave.first_row() + WaveMatrix<X>::row(0));
    Stretch rows{Params::kQueries, 0, kTile.rows};
    do {
      // `uniform` hides that the two uses exclude each other. clang 20 would join them by `else`,
      // hold two copies of the output across that, and spill the queries.
      const int my_queries = uniform(rows.is_queries() ? wave.first_row() / kKeys * kKeys : -1);
      const int key_end = uniform(rows.is_queries() ? 0 : rows.end);
      walk(p, shared, tile, finder, rows, [&](auto& landed, int first) {
        if (first == my_queries) wave.take_queries(landed, width);
        if (first < key_end) wave.attend(p, landed, width, first);
      });
      rows = rows.following(p, tile);
    } while (rows.begin < rows.end);
    wave.finish(p, tile);
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    for_each_tile(p, [&](const Tile& tile, int) { process(p, shared, move_words(tile, uniform)); });
  }
};

}  // namespace aiter_like
