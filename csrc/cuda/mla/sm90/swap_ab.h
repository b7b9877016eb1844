// MLA for 16 or 32 rows. wgmma takes 64 rows but as few columns as wanted, so the operands of both
// products are swapped:
//
//   S^T [64 keys, rows]     = K Q^T
//   O^T [512 columns, rows] = V^T P^T
//
// One warpgroup does all that. Another is the producer (producer.h), and with fp8 there are two.
// Bound by memory, and a small batch by latency.
#pragma once

#include "mla/sm90/producer.h"
#include "mla/sm90/transposed.h"

namespace aiter_like {

template <class Policy>
struct Sm90MlaSwapAB {
  AL_USE_POLICY(Policy);
  using Stage = MLAStage;

  static constexpr bool kHasFp8 = Format::kHasFp8;
  static constexpr int kRows = tile_rows(Policy::kFeatures);
  static constexpr int kLaneRows = kRows / 4, kRowSteps = kRows / 16;
  static constexpr int kProducers = kHasFp8 ? 2 : 1, kThreads = (1 + kProducers) * kWarpgroup;
  static constexpr int kMinBlocks = kHasFp8 ? 1 : 2;      // leaves the merge registers to wait in
  static constexpr int kRegisters = kHasFp8 ? 168 : 128;  // at launch
  static constexpr int kProducerRegisters =
      kRows > 16 ? (kHasFp8 ? 152 : 56) : (kHasFp8 ? 176 : 96);
  static constexpr int kAttentionRegisters =
      kRegisters + kProducers * (kRegisters - kProducerRegisters);
  static constexpr bool kStartsEarly = true;
  // A tile may start at any key, so the schedule can cut more finely than by whole tiles.
  static constexpr MLATile kTile{
      .rows = kRows, .keys = 32, .blocks_per_unit = 1, .has_cheap_splits = true};
  static constexpr int kOwnBarrier = 1;
  static constexpr int kQueryStage = ProducerStages::kQueryStage,
                       kValueSubtiles = Stage::kLastSubtile;

  struct Shared : ProducerStages {
    alignas(16) float sums[kRows][4];  // from each warp
    float row_max[kRows];
    CtaTile tile;  // these two wait for the end of an item
    X* destinations[kRows];
  };

  // The queries leave half or more of each of their subtiles spare. The first subtile holds a
  // tile's P there, and the last the warps' maxima. In the end, the results pass through.
  using Tops = Packed<float, kLaneRows>[4][kWaveSize];
  static_assert(2 * kRows <= SmemTileSw128::kRows && sizeof(Tops) <= SmemTileSw128::kBytes / 2);

  static AL_DEVICE char* spare(Shared& shared, int subtile) {
    return shared.stages[kQueryStage].subtiles[subtile].bytes + SmemTileSw128::kBytes / 2;
  }

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<Sm90MlaSwapAB>({p.schedule.shape.blocks()}, p, stream);
  }

  static AL_DEVICE void sync_warpgroup() { ptx::sync_named<kOwnBarrier, kWarpgroup>(); }

  // One work item.
  struct Attention {
    Array<ptx::Accumulator<kRows>, kValueSubtiles> output{};
    Array<OnlineSoftmax<TransposedScores>, kLaneRows> softmax;
    Array<typename Keys::MaxLogit, kLaneRows> max_logits;
    KeyTileCursor<Mask> cursor;

    AL_DEVICE Attention(const Params& p, const CtaTile& tile) : cursor(p, tile) {}

    using Scores = Array<Floats<2>, kLaneRows>;

    AL_DEVICE Scores mask(const Params& p, int item, const ptx::Accumulator<kRows>& products,
                          uint64_t valid) {
      Scores scores;
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        scores[i] = {products[0][i], products[1][i]};
        apply_mask<TransposedScores>(scores[i], valid);
      }
      if (cursor.is_cut_at_begin(p) || (cursor.is_cut_at_end() && valid >> max(cursor.unmasked, 0)))
          [[unlikely]] {
        const CtaTile tile = CtaTile::read(p, item);
        AL_UNROLL
        for (int i = 0; i < kLaneRows; ++i)
          apply_mask<TransposedScores>(scores[i], cursor.in_range(p, tile, transposed_row(i)));
      }
      cursor.advance();
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i) max_logits[i].see(scores[i]);
      return scores;
    }

    // Most tiles leave every `row_max` where it is, and then the warps need not compare their
    // maxima.
    AL_DEVICE bool must_rescale(const Scores& scores, float scale) const {
      bool mine = false;
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i)
        mine |= softmax[i].must_rescale(largest(scores[i]), scale);
      return uniform(ptx::sync_named_any(kOwnBarrier, kWarpgroup, mine));
    }

    AL_DEVICE void update_max(const Scores& scores, float scale, Tops& exchange) {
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
      for (int i = 0; i < kLaneRows; ++i) factors[i] = softmax[i].update_max(tops[i], scale);
      AL_UNROLL
      for (int i = 0; i < kValueSubtiles; ++i)
        output[i] = {output[i][0] * factors, output[i][1] * factors};
    }

    AL_DEVICE void publish_probs(Scores scores, float scale, char* to) {
      ptx::Accumulator<kRows> probs;
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        softmax[i].exponentiate(scores[i], scale);
        probs[0][i] = scores[i][0], probs[1][i] = scores[i][1];
      }
      store_transposed<X>(probs, to);
      ptx::fence_async_proxy();
      sync_warpgroup();
    }

    AL_DEVICE void add_values(const Stage& stage, const char* published) {
      const Descriptor values = Descriptor::of(stage.address());
      const Descriptor probs = Descriptor::of(ptx::shared_address(published));
      pin();
      ptx::wgmma_begin();
      AL_UNROLL
      for (int step = 0; step < Stage::kSteps; ++step) {
        AL_UNROLL
        for (int i = 0; i < kValueSubtiles; ++i) {
          ptx::wgmma_by_columns(
              X{}, output[i],
              values + (i * SmemTileSw128::kBytes + step * 16 * SmemTileSw128::kRowBytes),
              probs + step * 32);
        }
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      pin();
    }

    AL_DEVICE void pin() {
      AL_UNROLL
      for (int i = 0; i < kValueSubtiles; ++i) ptx::pin(output[i]);
    }

    // Stores each row's lse, and leaves its normalised results in shared memory.
    AL_DEVICE void finish(const Params& p, Shared& shared) const {
      const CtaTile tile = shared.tile;
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        const float total = TransposedScores::row_reduce(softmax[i].row_sum, Sum{});
        if (lane_id() < 4) shared.sums[transposed_row(i)][wave_id()] = total;
        if (threadIdx.x < 4) shared.row_max[transposed_row(i)] = softmax[i].row_max;
      }
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i)
        max_logits[i].template finish<TransposedScores>(p, tile, transposed_row(i), lane_id() < 4);
      sync_warpgroup();
      const int mine = lane_id() % kRows;
      const OnlineSoftmax<OneLane> whole{shared.row_max[mine],
                                         sum(widen(load<4>(shared.sums[mine])))};
      const SoftmaxResult result = whole.finish(p.sm_scale, kHasFp8 ? shared.deferred.value : 1);
      const float factor = tile.finish_row(p, mine, result, threadIdx.x < kRows).factor;
      Floats<kLaneRows> factors;
      AL_UNROLL
      for (int i = 0; i < kLaneRows; ++i) factors[i] = shuffle(factor, transposed_row(i));
      const auto round_to = [&]<class T>(T) {
        AL_UNROLL
        for (int i = 0; i < kValueSubtiles; ++i)
          store_transposed<T, kLaneRows>({output[i][0] * factors, output[i][1] * factors},
                                         spare(shared, i));
      };
      if constexpr (kHasFp8) {  // only then may the output have another type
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
      Array<Packed<X, 8>, kValueSubtiles> runs;
      AL_UNROLL
      for (int i = 0; i < kValueSubtiles; ++i)
        runs[i] = load<8>(
            reinterpret_cast<const X*>(spare(shared, i) + SmemTileSw128::offset(row, part)));
      const int columns = to ? p.output.width - part * 8 : 0;
      AL_UNROLL
      for (int i = 0; i < kValueSubtiles; ++i) {
        if (i * SmemTileSw128::kColumns < columns)
          store(to + i * SmemTileSw128::kColumns + part * 8, runs[i]);
      }
    }
    sync_warpgroup();
  }

  static AL_DEVICE void attend(const Params& p, Shared& shared) {
    Tops& exchange = *reinterpret_cast<Tops*>(spare(shared, kValueSubtiles));
    PipelineState<ProducerStages::kKeyStages> state;
    uint32_t query_parity = 0;
    for_each_tile(p, [&](const CtaTile& tile, int item) {
      Attention attention(p, tile);
      if (threadIdx.x == 0) shared.tile = tile;
      if (const int row = threadIdx.x; row < kRows)
        shared.destinations[row] = static_cast<X*>(tile.destination(p, row));
      shared.metadata[kQueryStage].full.wait(query_parity);
      query_parity ^= 1;
      bool is_first = true;
      for (int left = key_tiles(tile); left-- > 0; state.advance(), is_first = false) {
        const Stage& stage = shared.stages[state.stage];
        const StageMetadata& metadata = shared.metadata[state.stage];
        metadata.full.wait(state.parity);
        const Span span;
        const uint64_t valid = metadata.valid;
        ptx::Accumulator<kRows> products;
        multiply_stages<X>(products, stage, shared.stages[kQueryStage], p.row_width());
        if constexpr (kHasFp8)
          apply_deferred_scales<X>(p, shared.deferred, products, stage, shared.stages[kQueryStage]);
        arrive(shared.empty[kQueryStage], left == 0);
        cap_scores<ScoreMod>(p, products);
        const auto scores = attention.mask(p, item, products, valid);
        const float scale = p.sm_scale * kLog2E;
        if (is_first || attention.must_rescale(scores, scale))
          attention.update_max(scores, scale, exchange);
        attention.publish_probs(scores, scale, spare(shared, 0));
        attention.add_values(stage, spare(shared, 0));
        arrive(shared.empty[state.stage]);
        span.end(p.profiler, Profiler::kCompute, threadIdx.x == 0);
      }
      attention.finish(p, shared);
      store_rows(p, shared);
    });
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    prefetch_first_reads<Keys>(p);
    shared.prepare(p.row_width(), kWarpgroup);
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role > 0) [[likely]] {
      set_registers<kRegisters, kProducerRegisters>();
      wait_for_prior_grid();
      MlaProducer<Policy, kProducers>(p, shared, role - 1).run();
    } else {
      set_registers<kRegisters, kAttentionRegisters>();
      wait_for_prior_grid();
      attend(p, shared);
    }
  }
};

}  // namespace aiter_like
