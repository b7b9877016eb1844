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

  static AL_DEVICE void process(const Params& p, Shared& shared, const Tile& tile) {
    const int width = p.sources[0].latent.width + p.sources[0].rope.width;
    const Keys keys = move_words(Keys(p, tile), uniform);
    Wave wave;
    wave.visible_end[0] = tile.visible_end(p.requests, wave.first_row() + WaveMatrix<X>::row(0));
    const bool is_finder = wave.index < kBatch / kWaveSize;

    // The queries come first, by the same road, and then the keys of each source.
    int source = Params::kQueries, begin = 0, end = kTile.rows;
    do {
      const RowSource& from = p.sources[source];
      const bool is_queries = source == Params::kQueries;
      PendingIndex entry;
      const auto look_up = [&](int first) {
        if (!is_queries) entry = keys.find(p, source, first + threadIdx.x).load();
      };
      const auto list_batch = [&](int first) {
        const int row = first + threadIdx.x;
        shared.list[threadIdx.x] =
            addresses_of(from, is_queries ? query_place(tile, p.requests.heads, row)
                                          : keys.place(p, source, row, entry));
        look_up(first + kBatch);
      };
      if (is_finder) look_up(begin), list_batch(begin);
      sync_block();

      // Each turn fetches the rows from `next` on, and uses those before.
      Staged staged(from);
      for (int next = begin; next == begin || next < end + kTurn; next += kTurn) {
        const Span loading;
        const Addresses at = shared.list[(next - begin) % unsigned(kBatch) + Staged::row()];
        sync_block();
        settle_loads();
        if (next > begin) staged.commit(from, shared);
        if (is_finder && (next + kTurn - begin) % kBatch == 0) list_batch(next + kTurn);
        if (next < end) staged.fetch(from, at);
        if (next == begin) continue;
        sync_block();
        loading.end(p.profiler, Profiler::kLoad, threadIdx.x == 0);

        const Span computing;
        AL_NO_UNROLL
        for (int t = 0; t < kTiles; ++t) {
          const int first = next - kTurn + t * kKeys;
          if (is_queries && first == wave.first_row() / kKeys * kKeys)
            wave.take_queries(shared.tiles[t], width);
          if (!is_queries && first < end) wave.attend(p, shared.tiles[t], width, first);
        }
        computing.end(p.profiler, Profiler::kCompute, threadIdx.x == 0);
      }

      begin = is_queries ? tile.key_begin : end;
      source = keys.source(p, begin);
      end = min(tile.key_end, keys.source_end(p, source));
    } while (begin < end);
    wave.finish(p, tile);
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    for_each_tile(p, [&](const Tile& tile, int) { process(p, shared, move_words(tile, uniform)); });
  }
};

}  // namespace aiter_like
