// Values whose dtype is known only at run time, and the activations of the gates.
#pragma once

#include "kernels/common/packed.h"
#include "params/deltanet.h"

namespace aiter_like {

constexpr float kLog2OfE = 1.4426950408889634f;

// Adjacent values of a tensor whose dtype is X or fp32. Two loads serve either without a branch,
// and nothing waits for them until `get`.
template <class X, int kCount>
struct PendingFloats {
  using Half = std::conditional_t<kCount == 1, uint32_t, Packed<X, kCount + kCount % 2>>;
  Half low, high;

  static AL_DEVICE PendingFloats fetch(const void* row, int column, DType dtype) {
    const int is_wide = dtype == DType::kF32;
    const X* const first = static_cast<const X*>(row) + (column << is_wide);
    if constexpr (kCount == 1)
      return {first->bits, first[is_wide].bits};
    else
      return {load<kCount>(first), load<kCount>(first + is_wide * kCount)};
  }

  AL_DEVICE Floats<kCount> get(DType dtype) const {
    Floats<kCount> narrow, wide;
    if constexpr (kCount == 1)
      narrow[0] = unpack_pair(X{}, low)[0], wide[0] = bit_cast<float>(low | high << 16);
    else
      narrow = widen(low), wide = bit_cast<Floats<kCount>>(*this);
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) narrow[i] = dtype == DType::kF32 ? wide[i] : narrow[i];
    return narrow;
  }
};

// Calls `f` with a value of the element type that `dtype` names.
AL_DEVICE void with_float_type(DType dtype, auto f) {
  if (dtype == DType::kF32) return f(float{});
  dtype == DType::kBF16 ? f(bf16{}) : f(fp16{});
}

AL_DEVICE float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2OfE * x)); }

// log2(1 + 2^x). The series keeps a weak gate's relative precision, which the logarithm loses.
AL_DEVICE float softplus2(float x) {
  const float e = fast_exp2(-fabsf(x));
  const float series = e * fmaf(e, fmaf(e, kLog2OfE / 3, -kLog2OfE / 2), kLog2OfE);
  const float logarithm = fast_log2(1 + e);
  return fmaxf(x, 0) + (e < 0x1p-5f ? series : logarithm);
}

// A head's parameters of the gate, for kCount adjacent channels.
template <class X, int kCount>
struct PendingGate {
  PendingFloats<X, 1> a_log;
  PendingFloats<X, kCount> bias;

  static AL_DEVICE PendingGate fetch(const DeltaRuleParams& p, int head, int channel) {
    return {PendingFloats<X, 1>::fetch(p.a_log.at(head), 0, p.a_log.dtype),
            PendingFloats<X, kCount>::fetch(p.bias.at(head), channel, p.bias.dtype)};
  }

  // The base 2 logarithms of the decays, for one or more tokens' `g`.
  template <int kAll>
  AL_DEVICE Floats<kAll> log2_decays(const DeltaRuleParams& p, Floats<kAll> g) const {
    if (!p.has_a_log) return g * kLog2OfE;
    const float rate = fast_exp2(a_log.get(p.a_log.dtype)[0] * kLog2OfE);
    Floats<kCount> offset = bias.get(p.bias.dtype);
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) offset[i] = p.has_bias ? offset[i] * kLog2OfE : 0;
    if (p.lower_bound < 0) {
      AL_UNROLL
      for (int i = 0; i < kAll; ++i) {
        const float exponent = fmaf(g[i], -rate * kLog2OfE, -rate * offset[i % kCount]);
        g[i] = p.lower_bound * kLog2OfE * fast_reciprocal(1 + fast_exp2(exponent));
      }
    } else {
      AL_UNROLL
      for (int i = 0; i < kAll; ++i)
        g[i] = -rate * softplus2(fmaf(g[i], kLog2OfE, offset[i % kCount]));
    }
    return g;
  }
};

AL_DEVICE float activated_beta(const DeltaRuleParams& p, float beta) {
  const float sigmoid = fast_sigmoid(beta);
  return p.sigmoid_beta ? sigmoid : beta;
}

// What a query or a key is multiplied by.
AL_DEVICE float norm_factor(const DeltaRuleParams& p, float sum_of_squares) {
  const float inverse = fast_rsqrt(sum_of_squares + 1e-6f);
  const float factor = sum_of_squares == 0 ? 0 : inverse;
  return p.normalize_qk ? factor : 1;
}

}  // namespace aiter_like
