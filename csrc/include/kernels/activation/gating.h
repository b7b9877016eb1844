// Gated activations in registers, and the writing of their results. The activation ops and the
// epilogue of the experts' first product share them.
#pragma once

#include "kernels/common/quantize.h"
#include "kernels/common/reduce.h"
#include "params/activation.h"

namespace aiter_like {

// Sixteen bytes of bf16 or fp16, where only the run knows which.
using Halves = Packed<bf16, kActivationRun>;

template <int kRuns>
using Runs = Array<Floats<kActivationRun>, kRuns>;

AL_DEVICE Halves load_halves(const char* row, int column) {
  return load<kActivationRun>(reinterpret_cast<const bf16*>(row) + column);
}

template <int kRuns>
AL_DEVICE Runs<kRuns> widen_as(DType dtype, const Array<Halves, kRuns>& bits) {
  constexpr int kCount = kRuns * kActivationRun;
  return bit_cast<Runs<kRuns>>(dtype == DType::kBF16 ? widen(bit_cast<Packed<bf16, kCount>>(bits))
                                                     : widen(bit_cast<Packed<fp16, kCount>>(bits)));
}

AL_DEVICE Floats<kActivationRun> widen_as(DType dtype, Halves bits) {
  return widen_as<1>(dtype, Array<Halves, 1>{bits})[0];
}

template <int kCount>
AL_DEVICE Packed<bf16, kCount> narrow_as(DType dtype, const Floats<kCount>& values) {
  return dtype == DType::kBF16 ? narrow<bf16>(values)
                               : bit_cast<Packed<bf16, kCount>>(narrow<fp16>(values));
}

// `gate` and `up` are runs from the two halves of a row or, if interleaved, adjacent runs.
template <int kRuns>
AL_DEVICE Runs<kRuns> gated(const Gating& gating, Runs<kRuns> gate, Runs<kRuns> up) {
  constexpr float kLog2E = 1.44269504f;
  const auto for_each = [&](auto update) {
    AL_UNROLL
    for (int i = 0; i < kRuns * kActivationRun; ++i)
      update(gate[i / kActivationRun][i % kActivationRun],
             up[i / kActivationRun][i % kActivationRun]);
  };
  if (gating.is_interleaved) {
    AL_UNROLL
    for (int r = 0; r < kRuns; ++r) {
      const Runs<2> both{gate[r], up[r]};
      AL_UNROLL
      for (int i = 0; i < kActivationRun; ++i)
        gate[r][i] = both[i / 4][i % 4 * 2], up[r][i] = both[i / 4][i % 4 * 2 + 1];
    }
  }
  if (const float limit = gating.limit; limit < kInfinity) {  // fminf would lose a NaN
    for_each([&](float& g, float& u) {
      g = g > limit ? limit : g;
      u = (fabsf(u) > limit ? copysignf(limit, u) : u) + gating.up_offset;
    });
  }
  const auto sigmoid = [](float minus_log2) { return fast_reciprocal(1 + fast_exp2(minus_log2)); };
  if (gating.kind == Gating::kSigmoid) {
    const float slope = -kLog2E * gating.alpha;
    for_each([&](float& g, float u) { g = g * sigmoid(g * slope) * u; });
  } else if (gating.kind == Gating::kGeluTanh) {  // (1 + tanh z) / 2 is sigmoid(2 z)
    constexpr float kLinear = -2 * kLog2E * 0.79788456f, kCubic = kLinear * 0.044715f;
    for_each([&](float& g, float u) { g = g * sigmoid(g * fmaf(g * g, kCubic, kLinear)) * u; });
  } else {
    for_each([&](float& g, float u) { g = g * fmaf(erff(g * 0.70710678f), 0.5f, 0.5f) * u; });
  }
  return gate;
}

// Where a run goes. One that does not exist is not written.
struct RunPlace {
  int row, column;
  bool exists;
};

// A group's runs lie in adjacent lanes, and the whole wave must call this.
template <int kRuns>
AL_DEVICE void write_runs(const OutputRows& out, const Runs<kRuns>& values,
                          const Array<RunPlace, kRuns>& places) {
  constexpr int kCount = kRuns * kActivationRun;
  if (!out.scales) {
    const auto bits = bit_cast<Array<Halves, kRuns>>(
        narrow_as(out.values.dtype, bit_cast<Floats<kCount>>(values)));
    AL_UNROLL
    for (int r = 0; r < kRuns; ++r) {
      if (places[r].exists) store(out.values.at<bf16>(places[r].row) + places[r].column, bits[r]);
    }
    return;
  }
  const int group_size = 1 << out.log2_group_size;
  Floats<kRuns> amax;
  AL_UNROLL
  for (int r = 0; r < kRuns; ++r) amax[r] = max_abs(values[r]);
  const auto larger = [](Floats<kRuns> a, const Floats<kRuns>& b) {
    AL_UNROLL
    for (int r = 0; r < kRuns; ++r) a[r] = fmaxf(a[r], b[r]);
    return a;
  };
  amax = subwarp_reduce<128 / kActivationRun>(amax, larger, group_size / kActivationRun);
  Runs<kRuns> scaled;
  AL_UNROLL
  for (int r = 0; r < kRuns; ++r) {
    const auto [row, column, exists] = places[r];
    const DynamicScale scale(amax[r], out.rule);
    if (exists && (column & (group_size - 1)) == 0)
      scale.store_as(out.scales.dtype, out.scales.at(row, column >> out.log2_group_size));
    scaled[r] = values[r] * fast_reciprocal(scale.value);
  }
  const auto bits = bit_cast<Array<Packed<fp8, kActivationRun>, kRuns>>(
      to_fp8(bit_cast<Floats<kCount>>(scaled), out.values.dtype));
  AL_UNROLL
  for (int r = 0; r < kRuns; ++r) {
    if (places[r].exists) store(out.values.at<fp8>(places[r].row) + places[r].column, bits[r]);
  }
}

// The `index`-th run of dense rows. Past their end it stands on the last row, which may be read.
AL_DEVICE RunPlace nth_run(int index, int rows, const FastDiv& row_runs) {
  const auto [row, nth] = row_runs.divmod(index);
  return {min(row, rows - 1), nth * kActivationRun, row < rows};
}

}  // namespace aiter_like
