// Decode on NVIDIA. Several warps share each tile: each attends to its own split of the keys, and
// their results are merged in shared memory. So a small batch fills the GPU with few partial
// results in global memory, or none. A block works on as many tiles at once as fit. Bound by
// memory.
#pragma once

#include <ptx/hopper.h>

#include <algorithm>

#include "kernels/attention/common/format.h"
#include "params/attention.h"

namespace aiter_like {

// What a block reads first lies in one line of the constant cache.
struct alignas(64) FirstReads {
  FastDiv tile_warps, group_ctas;
  const WorkItem* items;
  const char* table;  // of pages
  int table_bytes;    // to prefetch
};

struct SplitKvParams : FirstReads, AttentionParams {};

// What a warp needs once its keys are done. It works that out while the first are on their way.
struct ItemMetadata {
  RowOutput outputs[kDecodeRows];
  int rows, next;
  float value_scale, empty_lse;
  bool has_fp8_output;
};

// A block leaves room for the merge kernel's blocks, which start beside it.
constexpr int kSplitKvBytes = kMaxSharedBytes - 8192;

constexpr int most_split_kv_warps(int bytes_each) {
  return std::min(kSplitKvBytes / (bytes_each + int(sizeof(ItemMetadata))), 8);
}

constexpr int split_kv_bytes_each(int warps) {
  return kSplitKvBytes / warps - sizeof(ItemMetadata);
}

template <class Warp, int kWarps>
struct SplitKvWarps {
  using Params = SplitKvParams;
  using X = typename Warp::X;
  using Format = typename Warp::Format;
  using Matrix = typename Warp::Matrix;

  static constexpr int kThreads = kWarps * kWaveSize, kValueDim = AL_VALUE_DIM;
  static constexpr int kSmallTableBytes = 1 << 18;  // much of a larger one may be unused
  static constexpr bool kStartsEarly = true;
  static constexpr int kRun = 4, kRunsPerRow = kValueDim / kRun;  // what a thread merges

  // A warp's results, normalised. They take the place of its stages.
  struct Partial {
    alignas(16) float values[kDecodeRows][kValueDim + 8];
    float lse[kDecodeRows];
  };

  union WarpMemory {
    typename Warp::Shared stages;
    Partial partial;
  };

  struct Shared {
    WarpMemory of_warp[kWarps];
    ItemMetadata metadata[kWarps];
  };

  struct TileWarps {
    int size, index, rank;  // `index` is within the block, and `rank` is this warp's

    AL_DEVICE void sync() const { ptx::sync_named(1 + index, size * kWaveSize); }
  };

  static AL_DEVICE CtaTile kv_split(const Params& p, CtaTile tile, int rank) {
    const int tiles = ceil_div(uint32_t(tile.key_end - tile.key_begin), kDecodeKeys);
    tile.key_end =
        min(tile.key_begin + p.tile_warps.div(tiles * (rank + 1)) * kDecodeKeys, tile.key_end);
    tile.key_begin += p.tile_warps.div(tiles * rank) * kDecodeKeys;
    return tile;
  }

  static AL_DEVICE void store_partial(const auto& accumulator, float scale, float value_scale,
                                      int rows, Partial& to) {
    constexpr int kEach = Matrix::kOutputColumns / 4;
    AL_UNROLL
    for (int r = 0; r < Matrix::kLaneRows; ++r) {
      if (r * 8 >= rows) break;
      const auto [lse, factor] = accumulator.softmax[r].finish(scale, value_scale);
      if (Matrix::sharer() == 0) to.lse[Matrix::row(r)] = lse;
      AL_UNROLL
      for (int i = 0; i < kValueDim / 4; i += Matrix::kRun) {
        Floats<Matrix::kRun> run;
        AL_UNROLL
        for (int j = 0; j < Matrix::kRun; ++j)
          run[j] = accumulator.output[i / kEach][r][i % kEach + j];
        store(&to.values[Matrix::row(r)][Matrix::lane_column() + Matrix::column(i)],
              narrow<float>(run * factor));
      }
    }
  }

  // All loads come first: this is the end of the kernel, and nothing hides its latency.
  static AL_DEVICE void merge(const Params& p, Shared& shared, TileWarps tile_warps, int row,
                              int column, const ItemMetadata& item) {
    const RowOutput place = item.outputs[row];
    Floats<kWarps> lse = filled<kWarps>(-kInfinity);
    Array<Packed<float, kRun>, kWarps> partials{};
    AL_UNROLL
    for (int rank = 0; rank < kWarps; ++rank) {
      if (rank >= tile_warps.size) continue;
      const Partial& partial = shared.of_warp[tile_warps.index * tile_warps.size + rank].partial;
      lse[rank] = partial.lse[row], partials[rank] = load<kRun>(&partial.values[row][column]);
    }
    RunningMerge<kRun> all;
    all.add_all(lse,
                [&](int rank) { return RunningMerge<kRun>{lse[rank], 1, widen(partials[rank])}; });
    if (column == 0 && place.lse) *place.lse = all.sum == 0 ? item.empty_lse : all.lse();
    const Floats<kRun> values = all.result(place.sink, 0);
    if (Format::kHasFp8 && item.has_fp8_output) {
      store(static_cast<fp8*>(place.values) + column,
            quantize_output(p.output, values, p.output.out.dtype));
    } else {
      store(static_cast<X*>(place.values) + column, narrow<X>(values));
    }
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    // The first CTA groups are the busy ones, and on an H100 they read faster on every other block.
    const uint32_t block = blockIdx.x / 2 + blockIdx.x % 2 * ceil_div(gridDim.x, 2);
    const int warp_index = uniform(wave_id());
    const auto [index_in_block, rank] = p.tile_warps.divmod(warp_index);
    const TileWarps tile_warps{p.tile_warps.divisor, index_in_block, rank};
    const auto [cta_group, member] =
        p.group_ctas.divmod(p.tile_warps.div(block * kWarps) + tile_warps.index);
    // Each load in the chain from item to page to keys would otherwise wait for memory in turn.
    const int line = (threadIdx.x * gridDim.x + blockIdx.x) * 128;
    ptx::prefetch_to_l2(lane_id() ? &p.items[cta_group].head_set : &p.items[cta_group].key_begin);
    if (line < p.table_bytes) ptx::prefetch_to_l2(p.table + line);
    wait_for_prior_grid();
    if (cta_group >= p.schedule.shape.cta_groups) return;
    Warp::prepare(p, shared.of_warp[warp_index].stages);
    for (int index = cta_group; index >= 0;) {
      WorkItem item = p.items[index];
      item.head_set = item.head_set * p.group_ctas.divisor + member;
      const CtaTile tile =
          kv_split(p, CtaTile::at(p, item, p.group_ctas.div(item.first_row), member), rank);
      const int rows = uniform(tile.rows);
      if (rows <= 0) return;  // only an idle CTA group's item has none

      Warp warp(p, shared.of_warp[warp_index].stages, tile);
      ItemMetadata& metadata = shared.metadata[warp_index];
      if (lane_id() < rows) metadata.outputs[lane_id()] = tile.output(p, lane_id());
      if (lane_id() == 0) {
        metadata.rows = rows, metadata.next = tile.next;
        if (Format::kHasFp8) metadata.has_fp8_output = Format::has_fp8_output(p, tile);
        metadata.empty_lse = tile.partial < 0 ? p.output.empty_lse : -kInfinity;
        metadata.value_scale = p.value_scale.of(tile);
      }
      const float scale = p.score_scale.of(tile);
      const auto& accumulator = warp.attend(scale);
      sync_wave();
      store_partial(accumulator, scale, metadata.value_scale, metadata.rows,
                    shared.of_warp[warp_index].partial);
      tile_warps.sync();
      AL_NO_UNROLL
      for (uint32_t task = rank * kWaveSize + lane_id(); task < metadata.rows * kRunsPerRow;
           task += tile_warps.size * kWaveSize) {
        const int row = task / kRunsPerRow;
        const int column = task % kRunsPerRow * kRun;
        if (!Format::kIsNarrow || column < p.output.width)
          merge(p, shared, tile_warps, row, column, metadata);
      }
      index = uniform(metadata.next);
      if (index >= 0) tile_warps.sync();
    }
  }

  // A kernel with fewer warps than the schedule counted on gives each tile fewer.
  static void launch(const AttentionParams& p, const Stream& stream) {
    const ScheduleShape& shape = p.schedule.shape;
    int warps_per_tile = std::max(kWarps / p.tiles_per_sm, 1);
    while (kWarps % warps_per_tile) --warps_per_tile;
    const Strided<2>& table = p.page_table.table;
    const int64_t table_bytes =
        (p.requests.batch - 1) * table.byte_stride[0] + p.page_table.entries * table.byte_stride[1];
    const Params params{
        {FastDiv::by(warps_per_tile), FastDiv::by(shape.group_ctas), p.schedule.items, table.data,
         table_bytes <= kSmallTableBytes ? int(table_bytes) : 0},
        p};
    launch_kernel<SplitKvWarps>({ceil_div(shape.blocks() * warps_per_tile, kWarps)}, params,
                                stream);
  }
};

}  // namespace aiter_like
