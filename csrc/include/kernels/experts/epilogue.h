// The end of every grouped product: results pass through shared memory, rounded to 16 bits, and
// leave it row by row, with their bias, activation and quantisation.
#pragma once

#include "kernels/activation/gating.h"
#include "kernels/experts/tiles.h"

namespace aiter_like {

// Rows of 256 results. Their runs are swizzled, so that a column of eight rows meets all banks.
template <int kRows>
struct StagedResults {
  static constexpr int kRowRuns = ProductParams::kTileColumns / kActivationRun;

  Halves runs[kRows][kRowRuns];

  AL_DEVICE Halves& at(uint32_t row, int run) { return runs[row][run ^ row % 8]; }

  // For one of kWaves. Sixteen lanes share a row, and each takes a run from either half of it.
  template <int kWaves>
  AL_DEVICE void write(const ProductParams& p, const ProductTile& tile, int wave) {
    constexpr int kLanes = kRowRuns / 2, kSlabRuns = kRowRuns / ProductParams::kSlabs;
    constexpr int kWaveRows = kWaveSize / kLanes, kStep = kWaves * kWaveRows;
    const int lane = lane_id() % kLanes, my_row = lane_id() / kLanes;
    Array<int, 2> sources, columns;
    AL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int run =
          p.is_gated && p.gating.is_interleaved ? 2 * lane + half : half * kLanes + lane;
      sources[half] = run;
      columns[half] = p.is_sliced && run >= kSlabRuns
                          ? p.columns
                          : tile.slab_row(p, run / kSlabRuns) + run % kSlabRuns * kActivationRun;
    }
    if (p.bias) [[unlikely]] {
      AL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int column = min(columns[half], p.columns - kActivationRun);
        const auto bias = widen_as(p.dtype, load_halves(p.bias.at(tile.expert), column));
        AL_NO_UNROLL
        for (int row = wave * kWaveRows + my_row; row < tile.rows; row += kStep) {
          Halves& run = at(row, sources[half]);
          run = narrow_as(p.dtype, widen_as(p.dtype, run) + bias);
        }
      }
    }
    if (p.is_gated) {
      AL_NO_UNROLL
      for (int first = wave * kWaveRows; first < tile.rows; first += kStep) {
        const int row = first + my_row;
        const auto values = gated<1>(p.gating, {widen_as(p.dtype, at(row, sources[0]))},
                                     {widen_as(p.dtype, at(row, sources[1]))});
        const RunPlace place{tile.first_row + row,
                             (tile.column_tile * kLanes + lane) * kActivationRun,
                             row < tile.rows && columns[1] < p.columns};
        write_runs<1>(p.out, values, {place});
      }
    } else {
      constexpr int kAtOnce = 2;
      AL_NO_UNROLL
      for (int first = wave * kWaveRows; first < tile.rows; first += kAtOnce * kStep) {
        Array<Halves, 2 * kAtOnce> bits;
        AL_UNROLL
        for (int i = 0; i < 2 * kAtOnce; ++i)
          bits[i] = at(first + i / 2 * kStep + my_row, sources[i % 2]);
        AL_UNROLL
        for (int i = 0; i < 2 * kAtOnce; ++i) {
          const int row = first + i / 2 * kStep + my_row;
          if (row < tile.rows && columns[i % 2] < p.columns)
            store(p.out.values.at<bf16>(tile.first_row + row) + columns[i % 2], bits[i]);
        }
      }
    }
  }
};

}  // namespace aiter_like
