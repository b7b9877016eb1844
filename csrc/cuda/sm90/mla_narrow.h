// MLA for 16 or 32 rows. wgmma takes 64 rows but as few columns as wanted, so both products are
// transposed:
//
//   scores [64 keys, rows]     = keys x queries
//   output [512 columns, rows] = values x weights
//
// One warpgroup does all that. Another loads (mla_loader.h), or with kTakesCodes two. Bound by
// memory, and a small batch by latency.
#pragma once

#include "sm90/mla_loader.h"

namespace aiter_like {

template <class X, class Keys, int kRows, bool kTakesCodes>
struct TransposedMLA {
  using Params = typename Keys::Params;
  using Stage = MLAStage;
  using Layout = AccumulatorLayout;

  static constexpr int kLaneRows = kRows / 4, kRowSteps = kRows / 16;
  static constexpr int kLoaders = kTakesCodes ? 2 : 1, kThreads = (1 + kLoaders) * kWarpgroup;
  static constexpr int kMinBlocks = kTakesCodes ? 1 : 2;  // leaves the merge registers to wait in
  static constexpr int kRegisters = kTakesCodes ? 168 : 128;  // at launch
  static constexpr int kLoaderRegisters =
      kRows > 16 ? (kTakesCodes ? 144 : 56) : (kTakesCodes ? 168 : 96);
  static constexpr int kAttentionRegisters =
      kRegisters + kLoaders * (kRegisters - kLoaderRegisters);
  static constexpr bool kStartsEarly = true;
  // A tile may start at any key, so the schedule can cut more finely than by whole tiles.
  static constexpr MLATile kTile{
      .rows = kRows, .keys = 32, .blocks_per_unit = 1, .is_narrow = true};
  static constexpr int kOwnBarrier = 1;
  static constexpr int kQueryStage = LoadedStages::kQueryStage, kValuePanels = Stage::kLastPanel;

  struct Shared : LoadedStages {
    alignas(16) float sums[kRows][4];  // from each warp
    float bases[kRows];
    Tile tile;  // these two wait for the end of an item
    X* destinations[kRows];
  };

  // The queries leave half or more of each of their panels spare. The first panel holds a tile's
  // weights there, and the last the warps' maxima. In the end, the results pass through.
  using Tops = Packed<float, kLaneRows>[4][kWaveSize];
  static_assert(2 * kRows <= Panel::kRows && sizeof(Tops) <= Panel::kBytes / 2);

  static AL_DEVICE char* spare(Shared& shared, int panel) {
    return shared.stages[kQueryStage].panels[panel].bytes + Panel::kBytes / 2;
  }

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<TransposedMLA>({p.schedule.shape.blocks()}, p, stream);
  }

  static AL_DEVICE void sync_warpgroup() { ptx::sync_named<kOwnBarrier, kWarpgroup>(); }

  // While a row is scored, every fourth lane has some of it.
  struct ScoreLanes {
    template <class Op>
    static AL_DEVICE float row_reduce(float value, Op op) {
      value = op(value, shuffle_xor<4>(value));
      value = op(value, shuffle_xor<8>(value));
      return op(value, shuffle_xor<16>(value));
    }
  };

  // When it is finished, one lane has all of it.
  struct OneLane {
    static AL_DEVICE float row_reduce(float value, auto) { return value; }
  };

  // Rounds a product's results, and turns them back into the rows of a panel.
  template <class T>
  static AL_DEVICE void transpose(const ptx::Accumulator<kRows>& results, char* rows) {
    const uint32_t mine =
        Panel::offset(lane_id() / 16 * 8 + lane_id() % 8, wave_id() * 2 + lane_id() / 8 % 2);
    AL_UNROLL
    for (int step = 0; step < kRowSteps; ++step) {
      ptx::stmatrix_transposed(ptx::shared_address(rows) + mine + step * 16 * Panel::kRowBytes,
                               to_operand<T>(results, step));
    }
  }

  // One work item.
  struct Attention {
    Array<ptx::Accumulator<kRows>, kValuePanels> output{};
    Array<OnlineSoftmax<ScoreLanes>, kLaneRows> softmax;
    Array<typename Keys::RowWatcher, kLaneRows> watchers;
    int seen_by_all;  // keys from the next tile's first to the first row's causal limit

    static AL_DEVICE int row(int i) { return Layout::lane_column() + Layout::column(i); }
    // This lane's two keys of a tile.
    static AL_DEVICE int line(int r) { return wave_id() * Layout::kRows + Layout::row(r); }

    AL_DEVICE Attention(const Params& p, const Tile& tile)
        : seen_by_all(uniform(tile.visible_end(p.requests, 0) - tile.key_begin)) {}

    using Scores = Array<Floats<2>, kLaneRows>;

    AL_DEVICE Scores mask(const Params& p, int item, const ptx::Accumulator<kRows>& products,
                          uint64_t exists) {
      Scores scores;
      AL_UNROLL
      for (int i = 0; i < 2 * kLaneRows; ++i)
        scores[i / 2][i % 2] = exists >> line(i % 2) & 1 ? products[i % 2][i / 2] : -kInfinity;
      if (seen_by_all < Stage::kRows && exists >> max(seen_by_all, 0)) [[unlikely]] {
        const Tile tile = Tile::read(p.schedule, p.requests.heads, item);
        const int ahead = seen_by_all - tile.visible_end(p.requests, 0);
        AL_UNROLL
        for (int i = 0; i < 2 * kLaneRows; ++i) {
          if (line(i % 2) >= tile.visible_end(p.requests, row(i / 2)) + ahead)
            scores[i / 2][i % 2] = -kInfinity;
        }
      }
      seen_by_all -= Stage::kRows;
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i) watchers[i].see(scores[i]);
      return scores;
    }

    // Most tiles leave every base where it is, and then the warps need not compare their maxima.
    AL_DEVICE bool must_move(const Scores& scores, float scale) const {
      bool mine = false;
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i) mine |= softmax[i].must_move(largest(scores[i]), scale);
      return uniform(ptx::sync_named_any(kOwnBarrier, kWarpgroup, mine));
    }

    AL_DEVICE void move_bases(const Scores& scores, float scale, Tops& exchange) {
      Floats<kLaneRows> tops, factors;
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i) tops[i] = largest(scores[i]);
      exchange[wave_id()][lane_id()] = narrow<float>(tops);
      sync_warpgroup();
      AL_UNROLL
      for (int warp = 0; warp < 4; ++warp) {
        const Floats<kLaneRows> theirs =
            widen(load<kLaneRows>(reinterpret_cast<const float*>(&exchange[warp][lane_id()])));
        AL_UNROLL
        for (int i = 0; i < kLaneRows; ++i) tops[i] = fmaxf(tops[i], theirs[i]);
      }
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i) factors[i] = softmax[i].follow(tops[i], scale);
      AL_UNROLL
      for (int i = 0; i < kValuePanels; ++i)
        output[i] = {output[i][0] * factors, output[i][1] * factors};
    }

    AL_DEVICE void publish_weights(Scores scores, float scale, char* to) {
      ptx::Accumulator<kRows> weights;
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        softmax[i].weigh(scores[i], scale);
        weights[0][i] = scores[i][0], weights[1][i] = scores[i][1];
      }
      transpose<X>(weights, to);
      ptx::fence_async_proxy();
      sync_warpgroup();
    }

    AL_DEVICE void add_values(const Stage& stage, const char* published) {
      const Descriptor values = Descriptor::of(stage.address());
      const Descriptor weights = Descriptor::of(ptx::shared_address(published));
      pin();
      ptx::wgmma_begin();
      AL_UNROLL
      for (int step = 0; step < Stage::kSteps; ++step) {
        AL_UNROLL
        for (int i = 0; i < kValuePanels; ++i) {
          ptx::wgmma_by_columns(X{}, output[i],
                                values + (i * Panel::kBytes + step * 16 * Panel::kRowBytes),
                                weights + step * 32);
        }
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      pin();
    }

    AL_DEVICE void pin() {
      AL_UNROLL
      for (int i = 0; i < kValuePanels; ++i) ptx::pin(output[i]);
    }

    // Stores each row's lse, and leaves its normalised results in shared memory.
    AL_DEVICE void finish(const Params& p, Shared& shared) const {
      const Tile tile = shared.tile;
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        const float total = ScoreLanes::row_reduce(softmax[i].sum, Sum{});
        if (lane_id() < 4) shared.sums[row(i)][wave_id()] = total;
        if (threadIdx.x < 4) shared.bases[row(i)] = softmax[i].base;
      }
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i)
        watchers[i].template finish<ScoreLanes>(p, tile, row(i), lane_id() < 4);
      sync_warpgroup();
      const int mine = lane_id() % kRows;
      const OnlineSoftmax<OneLane> whole{shared.bases[mine],
                                         sum(widen(load<4>(shared.sums[mine])))};
      const float factor =
          tile.finish_row(p.output, p.schedule.shape, mine, whole, p.sm_scale, threadIdx.x < kRows);
      Floats<kLaneRows> factors;
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i) factors[i] = shuffle(factor, row(i));
      const auto round_to = [&]<class T>(T) {
        AL_UNROLL
        for (int i = 0; i < kValuePanels; ++i)
          transpose<T>({output[i][0] * factors, output[i][1] * factors}, spare(shared, i));
      };
      if constexpr (kTakesCodes) {  // only then may the output have another type
        p.output.out.dtype == DType::kBF16 ? round_to(bf16{}) : round_to(fp16{});
      } else {
        round_to(X{});
      }
      sync_warpgroup();
    }
  };

  // Eight neighbouring lanes store a row.
  static AL_DEVICE void store_rows(const Params& p, Shared& shared) {
    const int part = threadIdx.x % 8;
    AL_UNROLL
    for (int step = 0; step < kRowSteps; ++step) {
      const int row = step * 16 + threadIdx.x / 8;
      X* const to = shared.destinations[row];
      Array<Packed<X, 8>, kValuePanels> runs;
      AL_UNROLL
      for (int i = 0; i < kValuePanels; ++i)
        runs[i] = load<8>(reinterpret_cast<const X*>(spare(shared, i) + Panel::offset(row, part)));
      const int columns = to ? p.output.width - part * 8 : 0;
      AL_UNROLL
      for (int i = 0; i < kValuePanels; ++i) {
        if (i * Panel::kColumns < columns) store(to + i * Panel::kColumns + part * 8, runs[i]);
      }
    }
    sync_warpgroup();
  }

  static AL_DEVICE void attend(const Params& p, Shared& shared) {
    Tops& exchange = *reinterpret_cast<Tops*>(spare(shared, kValuePanels));
    Ring<LoadedStages::kKeyStages> ring;
    uint32_t query_parity = 0;
    for_each_tile(p, [&](const Tile& tile, int item) {
      Attention attention(p, tile);
      if (threadIdx.x == 0) shared.tile = tile;
      if (const int row = threadIdx.x; row < kRows)
        shared.destinations[row] =
            static_cast<X*>(tile.destination(p.output, p.schedule.shape, row));
      shared.notes[kQueryStage].loaded.wait(query_parity);
      query_parity ^= 1;
      bool is_first = true;
      for (int left = key_tiles(tile); left-- > 0; ring.advance(), is_first = false) {
        const Stage& stage = shared.stages[ring.stage];
        const StageNotes& notes = shared.notes[ring.stage];
        notes.loaded.wait(ring.parity);
        const Span span;
        const uint64_t exists = notes.exists;
        ptx::Accumulator<kRows> products;
        multiply_stages<X>(products, stage, shared.stages[kQueryStage], row_width(p));
        arrive(shared.freed[kQueryStage], left == 0);
        const auto scores = attention.mask(p, item, products, exists);
        const float scale = p.sm_scale * kLog2E;
        if (is_first || attention.must_move(scores, scale))
          attention.move_bases(scores, scale, exchange);
        attention.publish_weights(scores, scale, spare(shared, 0));
        attention.add_values(stage, spare(shared, 0));
        arrive(shared.freed[ring.stage]);
        span.end(p.profiler, Profiler::kCompute, threadIdx.x == 0);
      }
      attention.finish(p, shared);
      store_rows(p, shared);
    });
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    prefetch_first_reads<Keys>(p);
    shared.prepare(row_width(p), kWarpgroup);
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role > 0) [[likely]] {
      set_registers<kRegisters, kLoaderRegisters>();
      await_kernel_before();
      RowLoader<X, Keys, kRows, kLoaders, kTakesCodes>(p, shared, role - 1).run();
    } else {
      set_registers<kRegisters, kAttentionRegisters>();
      await_kernel_before();
      attend(p, shared);
    }
  }
};

}  // namespace aiter_like
