// MLA for 64 rows: PortableMla's products, with a loader that spends fewer vector instructions.
// Those are what limits an fp8 cache.
//
// Finding a row takes more instructions than copying it. So each of kBatch threads finds one row,
// and lists its addresses in LDS for the lanes that copy it. A turn copies kTiles tiles, so that
// enough bytes are in flight to cover the wait for memory.
#pragma once

#include "copies.h"
#include "kernels/attention/mla/portable.h"

namespace aiter_like {

template <class Policy, int kTiles, class Matrix, class KeyMatrix>
struct CdnaMlaM64 {
  AL_USE_POLICY(Policy);
  using Portable = PortableMla<Policy, 2, 1, Matrix, KeyMatrix>;
  using Wave = typename Portable::Wave;

  static constexpr MLATile kTile = Portable::kTile;
  static constexpr int kThreads = Portable::kThreads, kKeys = Portable::kKeys;
  static constexpr int kTurn = kTiles * kKeys, kLanes = kThreads / kTurn, kBatch = 256;

  using Loader = RowLoader<typename Portable::Key, kLanes>;

  // Four waves read each value. A second copy of an fp8 tile saves each of them widening it.
  static constexpr bool kHasWidenedCopy = !std::is_same_v<Matrix, KeyMatrix>;

  struct TileAndCopy : Portable::Shared {
    alignas(16) typename Portable::Value widened[kKeys][Portable::kValuePitch];

    AL_DEVICE auto& values() const { return widened; }
  };

  struct Shared {
    std::conditional_t<kHasWidenedCopy, TileAndCopy, typename Portable::Shared> tiles[kTiles];
    RowPointers list[kBatch];
  };

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<CdnaMlaM64>({p.schedule.shape.blocks()}, p, stream);
  }

  // Without this the compiler would use flat loads, which every wait for LDS waits for too.
  static AL_DEVICE RowPointers in_memory(const RowPointers& row) {
    const auto global = [](const char* address) {
      return (const char*)(const char __attribute__((address_space(1)))*)uint64_t(address);
    };
    return {global(row.latent), global(row.scales), global(row.rope)};
  }

  // The rows of an item that come from one source: first its queries, and then each cache's keys.
  struct SourceRows {
    int source, begin, end;

    AL_DEVICE bool is_queries() const { return source == Params::kQueries; }

    AL_DEVICE SourceRows following(const Params& p, const CtaTile& tile) const {
      const int first = is_queries() ? tile.key_begin : end, from = Keys::source(p, first);
      return {from, first, min(tile.key_end, Keys::source_end(p, from))};
    }
  };

  // Each of the first kBatch threads finds one row of the batch with which `rows` begins.
  struct RowFinder {
    Keys keys;
    PendingIndex entry{};

    static AL_DEVICE bool is_idle() { return uniform(wave_id()) >= kBatch / kWaveSize; }

    AL_DEVICE void list(const Params& p, Shared& shared, const CtaTile& tile,
                        const SourceRows& rows) {
      if (is_idle() || rows.begin >= rows.end) return;
      const int row = rows.begin + threadIdx.x;
      const RowIndex place =
          rows.is_queries() ? query_index(p, tile, row) : keys.place(p, row, entry, rows.source);
      shared.list[threadIdx.x] = RowPointers::of(p.sources[rows.source], place);
    }

    // Asks for the entries of the batch after, which may be of the next source.
    AL_DEVICE void look_ahead(const Params& p, const CtaTile& tile, SourceRows rows) {
      if (is_idle()) return;
      rows.begin += kBatch;
      if (rows.begin >= rows.end) rows = rows.following(p, tile);
      entry = keys.look_up(p, rows.begin + threadIdx.x, rows.source);
    }
  };

  // Each turn fetches the rows from `next` on, and calls `use` for each tile of those before.
  static AL_DEVICE void main_loop(const Params& p, Shared& shared, const CtaTile& tile,
                                  RowFinder& finder, const SourceRows& rows, auto use) {
    const auto [source, begin, end] = rows;
    const int row = threadIdx.x / kLanes;
    auto& to = shared.tiles[row / kKeys];
    const Loader loader(p.sources[source]);
    typename Loader::Registers in_flight;
    finder.list(p, shared, tile, rows);
    sync_block();
    for (int next = begin; next == begin || next < end + kTurn; next += kTurn) {
      const Span loading;
      const int in_batch = unsigned(next - begin) % kBatch;
      const RowPointers at = shared.list[in_batch + row];
      sync_block();
      wait_for_loads();
      if (next > begin) {
        loader.commit(in_flight, to.tile[row % kKeys], to.exists[row % kKeys]);
        if constexpr (kHasWidenedCopy)
          loader.commit_widened(in_flight, to.widened[row % kKeys],
                                p.output.width > p.sources[source].latent.width);
      }
      if (in_batch == kBatch - kTurn) finder.list(p, shared, tile, {source, next + kTurn, end});
      if (next < end) {
        loader.fetch(in_flight, in_memory(at), at.latent);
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

  static AL_DEVICE void process(const Params& p, Shared& shared, const CtaTile& tile) {
    RowFinder finder{Keys(p, tile, tile.key_end)};
    Wave wave{Portable::scales_of(p)};
    wave.take_ranges(p, tile);
    SourceRows rows{Params::kQueries, 0, kTile.rows};
    do {
      // `uniform` hides that the two uses exclude each other. clang 20 would join them by `else`,
      // hold two copies of the output across that, and spill the queries.
      const int my_queries = uniform(rows.is_queries() ? wave.first_row() / kKeys * kKeys : -1);
      const int key_end = uniform(rows.is_queries() ? 0 : rows.end);
      main_loop(p, shared, tile, finder, rows, [&](auto& landed, int first) {
        if (first == my_queries) wave.take_queries(landed, Portable::row_width(p));
        if (first < key_end) wave.attend(p, landed, first);
      });
      rows = rows.following(p, tile);
    } while (rows.begin < rows.end);
    wave.finish(p, tile);
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    MlaTiles<Policy>::for_each(p, [&](const CtaTile& tile, int item) {
      process(p, shared, move_words(tile, uniform));
      Portable::fold(p, item);
    });
  }
};

}  // namespace aiter_like
