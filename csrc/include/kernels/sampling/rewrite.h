// Softmax, renormalising and masking: finds a row's threshold and mass, then writes the row anew.
//
// In a small batch several blocks share a row. Each finds the same threshold for itself, on a
// compute unit that would otherwise idle, and writes its own part. Bound by memory in a large
// batch.
#pragma once

#include "kernels/sampling/distribution.h"

namespace aiter_like {

template <int kResidentBlocks>
struct Rewrite : RowKernel {
  static constexpr int kRuns = 2, kMinBlocks = kResidentBlocks;

  static void launch(const RewriteParams& p, const Stream& stream) {
    const int rows = p.vocabulary.scores.count, threads = threads_for(p.vocabulary);
    if (rows == 0) return;
    const int tiles = ceil_div(p.vocabulary.scores.width, threads * kRuns * kRun);
    const int spare = rows < stream.compute_units ? stream.compute_units / rows : 1;
    summarize_rows(p.vocabulary, stream);
    launch_kernel<Rewrite>({rows, tiles < spare ? tiles : spare, threads}, p,
                           stream_for(rows, stream));
  }

  static AL_DEVICE void run(const RewriteParams& p, Shared& shared) {
    const int index = blockIdx.x;
    const ScoreRow row = ScoreRow::of(p.vocabulary.scores, index);
    const ScoreRow out{p.out.at(index), p.out.dtype, row.length};
    Distribution tokens(row, p.vocabulary, index, shared);
    const float top_p = p.top_p[index], temperature = p.vocabulary.temperature[index];
    if (top_p != top_p) p.top_p.bad_entry.report();
    if (!(temperature >= 0 && temperature < kInfinity)) p.vocabulary.temperature.bad_entry.report();
    const float threshold =
        top_p < 1 ? tokens.threshold_of_top_p(top_p) : tokens.threshold_of_top_k(p.top_k[index]);
    float share = 0;
    if (!p.masks) {
      tokens.raise_threshold(threshold);
      share = 1 / fmaxf(tokens.mass(), 0x1p-126f);
    }
    const auto rewritten = [&](float score) {
      if (score < threshold) return p.masks ? -kInfinity : 0;
      return p.masks || score != score ? score : tokens.weight(score) * share;
    };

    const int tile = blockDim.x * kRuns * kRun;
    for (int first = blockIdx.y * tile; first < row.length; first += gridDim.y * tile) {
      Array<int, kRuns> starts;
      AL_UNROLL
      for (int r = 0; r < kRuns; ++r) starts[r] = first + (r * blockDim.x + threadIdx.x) * kRun;
      Runs<kRuns> runs = row.load_runs(starts);
      AL_UNROLL
      for (int r = 0; r < kRuns; ++r) {
        AL_UNROLL
        for (int i = 0; i < kRun; ++i) runs[r][i] = rewritten(runs[r][i]);
        out.store_run(starts[r], runs[r]);
      }
    }
  }
};

}  // namespace aiter_like
