// Sorts the pairs by expert and lists their tiles, while the launch's other blocks quantise x.
//
// Each sorting block places a range of pairs. It needs the experts' counts before that range, in
// each of its ranking waves' parts, and after. If the pairs are few it counts all of them itself.
// Otherwise a first launch has counted each block's range.
#pragma once

#include <algorithm>

#include "kernels/activation/gating.h"
#include "kernels/common/scan.h"
#include "params/experts.h"

namespace aiter_like {

struct SortPairs {
  static constexpr int kThreads = 512, kMinBlocks = 2, kRankingWaves = 8;
  static constexpr int kRuns = 4;  // of x, for a thread

  struct Params : SortParams {
    FastDiv by_experts;
    int sorting_blocks, log2_wave_pairs;
    bool only_counts;
  };

  struct Shared {
    int counts[kRankingWaves + 2][kMaxLocalExperts];
    int partial[2][kThreads / kWaveSize];
  };

  static void launch(const SortParams& p, const Stream& stream) {
    Params params{p, FastDiv::by(p.experts), 1, 5 + (kWaveSize > 32), true};
    while ((params.sorting_blocks = ceil_div(p.pairs, kRankingWaves << params.log2_wave_pairs)) >
           std::min(Params::kMostBlocks, ceil_div(stream.compute_units, 2))) {
      ++params.log2_wave_pairs;
    }
    if (p.pairs > Params::kFewPairs)
      launch_kernel<SortPairs>({params.sorting_blocks}, params, stream);
    params.only_counts = false;
    const int runs = p.quantized.values ? p.tokens * p.row_runs.divisor : 0;
    launch_kernel<SortPairs>({params.sorting_blocks + ceil_div(runs, kThreads * kRuns)}, params,
                             stream);
  }

  static AL_DEVICE void quantize(const Params& p, int block) {
    Array<RunPlace, kRuns> places;
    Array<Halves, kRuns> bits;
    AL_UNROLL
    for (int r = 0; r < kRuns; ++r) {
      places[r] = nth_run((block * kRuns + r) * kThreads + threadIdx.x, p.tokens, p.row_runs);
      bits[r] = load_halves(p.x.at(places[r].row), places[r].column);
    }
    write_runs(p.quantized, widen_as(p.x.dtype, bits), places);
  }

  static AL_DEVICE void count(const Params& p, Shared& shared, int begin) {
    constexpr int kAtOnce = 4;
    const bool counts_all = p.pairs <= Params::kFewPairs;
    const int end =
        counts_all ? p.pairs : min(begin + (kRankingWaves << p.log2_wave_pairs), p.pairs);
    for (int first = (counts_all ? 0 : begin) + threadIdx.x; first < end;
         first += kAtOnce * kThreads) {
      Array<PendingIndex, kAtOnce> ids;
      AL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kThreads < end) ids[i] = p.request(first + i * kThreads);
      }
      AL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int wave = (first + i * kThreads - begin) >> p.log2_wave_pairs;
        const int expert = p.local_expert(ids[i]);
        if (expert >= 0)
          atomicAdd(&shared.counts[min(max(wave, -1), kRankingWaves) + 1][expert], 1);
      }
    }
    if (counts_all || p.only_counts) return;
    const int entries = p.sorting_blocks * p.experts;
    for (int first = threadIdx.x; first < entries; first += kAtOnce * kThreads) {
      Array<int, kAtOnce> counts;
      AL_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        counts[i] = p.block_counts[min(first + i * kThreads, entries - 1)];
      AL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const auto [block, expert] = p.by_experts.divmod(first + i * kThreads);
        if (block < p.sorting_blocks && block != int(blockIdx.x))
          atomicAdd(&shared.counts[block < int(blockIdx.x) ? 0 : kRankingWaves + 1][expert],
                    counts[i]);
      }
    }
  }

  static AL_DEVICE void save_counts(const Params& p, const Shared& shared) {
    for (int expert = threadIdx.x; expert < p.experts; expert += kThreads) {
      int count = 0;
      AL_UNROLL
      for (int i = 1; i <= kRankingWaves; ++i) count += shared.counts[i][expert];
      p.block_counts[blockIdx.x * p.experts + expert] = count;
    }
  }

  // Turns each count into the first row of what it counted. A thread takes an expert.
  static AL_DEVICE void scan(const Params& p, Shared& shared) {
    int rows_before = 0, tiles_before = 0;
    for (int first = 0; first < p.experts; first += kThreads) {
      const int expert = first + threadIdx.x;
      Array<int, kRankingWaves + 2> counts;
      int rows = 0;
      AL_UNROLL
      for (int i = 0; i < kRankingWaves + 2; ++i)
        rows += counts[i] = expert < p.experts ? shared.counts[i][expert] : 0;
      const int tiles = (rows + (1 << p.log2_tile_rows) - 1) >> p.log2_tile_rows;
      const auto row_sum = block_prefix_sum(rows, shared.partial[0]);
      const auto tile_sum = block_prefix_sum(tiles, shared.partial[1]);
      const int first_row = rows_before + row_sum.before;
      const int first_tile = tiles_before + tile_sum.before;
      AL_UNROLL
      for (int i = 0, row = first_row; i <= kRankingWaves; row += counts[i++])
        shared.counts[i][expert] = row;
      AL_NO_UNROLL
      for (int tile = blockIdx.x; tile < tiles; tile += p.sorting_blocks) {
        const int lead = tile / RowGroup::kMostTiles * RowGroup::kMostTiles;
        const int before = lead << p.log2_tile_rows;
        p.groups[first_tile + tile] = {expert, first_row + before,
                                       min(rows - before, RowGroup::kMostTiles << p.log2_tile_rows),
                                       first_tile + lead};
      }
      rows_before += row_sum.total, tiles_before += tile_sum.total;
      sync_block();
    }
    if (blockIdx.x > 0) return;
    if (threadIdx.x < 2) p.claimed_tiles[threadIdx.x] = 0;
    for (int tile = tiles_before + threadIdx.x; tile < p.tiles; tile += kThreads)
      p.groups[tile] = {};
  }

  // Lanes with the same expert find each other by a vote on each of its bits.
  static AL_DEVICE void place(const Params& p, int* next_rows, int pair, PendingIndex id) {
    const int expert = p.local_expert(id);
    LaneMask same = ballot(expert >= 0);
    AL_UNROLL
    for (int bit = 1; bit < kMaxLocalExperts; bit *= 2) {
      const LaneMask set = ballot(expert & bit);
      same &= expert & bit ? set : ~set;
    }
    const int rank = count_lanes(same & ((LaneMask{1} << lane_id()) - 1));
    const int row = expert >= 0 ? next_rows[expert] + rank : -1;
    sync_wave();
    if (row >= 0 && rank == 0) next_rows[expert] += count_lanes(same);
    sync_wave();
    if (row >= 0) p.token_of_row[row] = p.top_k.div(pair);
    if (pair < p.pairs) p.row_of_pair[pair] = row;
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    if (int(blockIdx.x) >= p.sorting_blocks) return quantize(p, blockIdx.x - p.sorting_blocks);
    const int begin = blockIdx.x * kRankingWaves << p.log2_wave_pairs;
    const int first = begin + (wave_id() << p.log2_wave_pairs);
    PendingIndex id = p.request(first + lane_id());
    for (int expert = threadIdx.x; expert < p.experts; expert += kThreads) {
      AL_UNROLL
      for (int i = 0; i < kRankingWaves + 2; ++i) shared.counts[i][expert] = 0;
    }
    sync_block();
    count(p, shared, begin);
    sync_block();
    if (p.only_counts) return save_counts(p, shared);
    scan(p, shared);
    if (wave_id() >= kRankingWaves) return;
    const int end = min(first + (1 << p.log2_wave_pairs), p.pairs);
    for (int at = first; at < end; at += kWaveSize) {
      const PendingIndex next = p.request(at + kWaveSize + lane_id());
      place(p, shared.counts[wave_id() + 1], at + lane_id(), id);
      id = next;
    }
  }
};

}  // namespace aiter_like
