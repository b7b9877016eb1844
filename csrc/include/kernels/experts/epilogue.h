// The end of every grouped product: results pass through shared memory, rounded to 16 bits, and
// leave it row by row, with their bias, activation and quantisation.
#pragma once

#include "kernels/activation/gating.h"
#include "kernels/experts/tiles.h"

namespace aiter_like {

// Lines of 256 results. Their runs are swizzled, so that a column of eight lines meets all banks.
struct StagedResults {
  static constexpr int kWaves = 8, kWaveLines = 8, kLines = kWaves * kWaveLines;
  static constexpr int kLineRuns = ProductParams::kTileColumns / kActivationRun;

  Halves runs[kLines][kLineRuns];

  AL_DEVICE Halves& at(int line, int run) { return runs[line][run ^ line % 8]; }

  // Writes out a wave's lines, which hold the tile's rows from `first` on. Sixteen lanes share a
  // line, and each takes a run from either half of it.
  AL_DEVICE void write(const ProductParams& p, const ProductTile& tile, int wave, int first) {
    constexpr int kLanes = kLineRuns / 2, kAtOnce = kWaveSize / kLanes;
    constexpr int kRuns = kWaveLines / kAtOnce, kSlabRuns = kLineRuns / ProductParams::kSlabs;
    if (first >= tile.rows) return;
    const int lane = lane_id() % kLanes, line = lane_id() / kLanes;
    const bool is_interleaved = p.is_gated && p.gating.is_interleaved;
    Array<Array<Halves, kRuns>, 2> bits;
    Array<int, 2> columns;
    AL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int run = is_interleaved ? 2 * lane + half : half * kLanes + lane;
      columns[half] = p.is_sliced && run >= kSlabRuns
                          ? p.columns
                          : tile.slab_row(p, run / kSlabRuns) + run % kSlabRuns * kActivationRun;
      AL_UNROLL
      for (int r = 0; r < kRuns; ++r)
        bits[half][r] = at(wave * kWaveLines + r * kAtOnce + line, run);
    }
    if (p.bias) [[unlikely]] {
      AL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int column = min(columns[half], p.columns - kActivationRun);
        const auto bias = widen_as<1>(p.dtype, {load_halves(p.bias.at(tile.expert), column)});
        AL_UNROLL
        for (int r = 0; r < kRuns; ++r)
          bits[half][r] = narrow_as(p.dtype, widen_as<1>(p.dtype, {bits[half][r]})[0] + bias[0]);
      }
    }
    Array<RunPlace, kRuns> places;
    AL_UNROLL
    for (int r = 0; r < kRuns; ++r) {
      const int row = first + r * kAtOnce + line;
      places[r] = {
          tile.first_row + row, (tile.column_tile * kLanes + lane) * kActivationRun,
          row < tile.rows && columns[0] < p.columns && (!p.is_gated || columns[1] < p.columns)};
    }
    if (p.is_gated) {
      const auto values = gated(p.gating, widen_as(p.dtype, bits[0]), widen_as(p.dtype, bits[1]));
      return write_runs(p.out, values, places);
    }
    AL_UNROLL
    for (int r = 0; r < kRuns; ++r) {
      bf16* const row = p.out.values.at<bf16>(places[r].row);
      if (places[r].exists) store(row + columns[0], bits[0][r]);
      if (places[r].exists && columns[1] < p.columns) store(row + columns[1], bits[1][r]);
    }
  }
};

}  // namespace aiter_like
