// RMSNorm of each head, times an activated gate. Sixteen lanes share a row. Bound by memory.
#pragma once

#include "kernels/common/chunk.h"
#include "kernels/common/reduce.h"
#include "values.h"

namespace aiter_like {

template <class X>
struct GatedNorm {
  static constexpr int kThreads = 256, kSharers = 16, kRows = kThreads / kSharers;
  static constexpr int kRun = 8, kRuns = kMaxGatedNormWidth / kSharers / kRun;

  static AL_DEVICE int column(int run) { return (run * kSharers + threadIdx.x % kSharers) * kRun; }

  static AL_DEVICE void run(const GatedNormParams& p) {
    const int row = blockIdx.x * kRows + threadIdx.x / kSharers;
    const auto [token, head] = p.heads.divmod(row);
    const int width = row < p.rows ? p.width : 0;
    Array<Packed<X, kRun>, kRuns> x, gate;
    Array<PendingFloats<X, kRun>, kRuns> weight;
    AL_UNROLL
    for (int j = 0; j < kRuns; ++j) {
      x[j] = load_first<true, kRun>(p.x.at<X>(token, head) + column(j), width - column(j));
      gate[j] = load_first<true, kRun>(p.gate.at<X>(token, head) + column(j), width - column(j));
      weight[j] = weight[j].fetch(p.weight.data, min(column(j), p.width - kRun), p.weight.dtype);
    }
    float squares = 0;
    AL_UNROLL
    for (int j = 0; j < kRuns; ++j) squares += sum_of_squares(widen(x[j]));
    const float factor = fast_rsqrt(subwarp_reduce<kSharers>(squares, Sum{}) / p.width + p.eps);
    AL_UNROLL
    for (int j = 0; j < kRuns; ++j) {
      if (column(j) >= width) break;
      Floats<kRun> y = widen(x[j]) * factor * weight[j].get(p.weight.dtype);
      const Floats<kRun> z = widen(gate[j]);
      AL_UNROLL
      for (int i = 0; i < kRun; ++i) y[i] *= fast_sigmoid(z[i]) * (p.is_silu ? z[i] : 1);
      store(p.out.at<X>(token, head) + column(j), narrow<X>(y));
    }
  }
};

}  // namespace aiter_like
