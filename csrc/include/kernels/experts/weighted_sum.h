// Each token's weighted sum of its experts' results. A thread takes 8 columns. Bound by memory.
#pragma once

#include "kernels/activation/gating.h"
#include "kernels/common/chunk.h"
#include "params/experts.h"

namespace aiter_like {

struct WeightedSum {
  static constexpr int kThreads = 256, kAtOnce = 8;
  static constexpr bool kStartsEarly = true;  // the product before it writes only `rows`

  static void launch(const WeightedSumParams& p, const Stream& stream) {
    launch_kernel<WeightedSum>({ceil_div(p.tokens * p.row_runs.divisor, kThreads)}, p, stream);
  }

  static AL_DEVICE void run(const WeightedSumParams& p) {
    const auto [token, column, exists] =
        nth_run(blockIdx.x * kThreads + threadIdx.x, p.tokens, p.row_runs);
    Floats<kActivationRun> sums{};
    for (int first = 0; first < p.top_k; first += kAtOnce) {
      Array<int, kAtOnce> rows;
      AL_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        rows[i] = first + i < p.top_k ? p.row_of_pair[token * p.top_k + first + i] : -1;
      const auto weights = load_any_floats<kAtOnce>(
          p.weights.dtype, [&](int i) { return p.weights.at(token, min(first + i, p.top_k - 1)); });
      if (first == 0) wait_for_prior_grid();
      Array<Halves, kAtOnce> bits{};
      AL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (rows[i] >= 0) bits[i] = load_halves(p.rows.at(rows[i]), column);
      }
      AL_UNROLL
      for (int i = 0; i < kAtOnce; ++i)  // the weight of padding may be NaN
        sums = sums + widen_as(p.out.dtype, bits[i]) * (rows[i] >= 0 ? weights[i] : 0.f);
    }
    if (exists) store(p.out.at<bf16>(token) + column, narrow_as(p.out.dtype, sums));
  }
};

}  // namespace aiter_like
