// Values whose dtype is known only at run time, and the activations of the gates.
#pragma once

#include "kernels/common/packed.h"
#include "params/deltanet.h"

namespace aiter_like {

constexpr float kLog2OfE = 1.4426950408889634f;

// Adjacent values of a tensor whose dtype is X or fp32. Nothing waits for the load until `get`.
template <class X, int kCount>
struct PendingFloats {
  Packed<float, kCount> bits{};

  AL_DEVICE void fetch(const void* row, int column, DType dtype) {
    if (dtype == DType::kF32) {
      bits = load<kCount>(static_cast<const float*>(row) + column);
    } else if constexpr (kCount == 1) {
      bits.word[0] = static_cast<const X*>(row)[column].bits;
    } else {
      const auto narrow = load<kCount>(static_cast<const X*>(row) + column);
      AL_UNROLL
      for (int i = 0; i < kCount / 2; ++i) bits.word[i] = narrow.word[i];
    }
  }

  AL_DEVICE Floats<kCount> get(DType dtype) const {
    Floats<kCount> values = widen(bits);
    if (dtype != DType::kF32) {
      AL_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = unpack_pair(X{}, bits.word[i / 2])[i % 2];
    }
    return values;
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
  return fmaxf(x, 0) + (e < 0x1p-5f ? series : fast_log2(1 + e));
}

// The base 2 logarithms of the decays, from `g` plus its bias.
template <int kCount>
AL_DEVICE Floats<kCount> log2_decays(const DeltaRuleParams& p, Floats<kCount> g, float a_log) {
  if (!p.a_log) return g * kLog2OfE;
  const float rate = fast_exp2(a_log * kLog2OfE);
  if (p.lower_bound < 0) {
    AL_UNROLL
    for (int i = 0; i < kCount; ++i)
      g[i] = p.lower_bound * kLog2OfE * fast_reciprocal(1 + fast_exp2(-kLog2OfE * rate * g[i]));
  } else {
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) g[i] = -rate * softplus2(g[i] * kLog2OfE);
  }
  return g;
}

AL_DEVICE float activated_beta(const DeltaRuleParams& p, float beta) {
  return p.sigmoid_beta ? fast_sigmoid(beta) : beta;
}

// What a query or a key is multiplied by.
AL_DEVICE float norm_factor(const DeltaRuleParams& p, float sum_of_squares) {
  if (!p.normalize_qk) return 1;
  return sum_of_squares == 0 ? 0 : fast_rsqrt(sum_of_squares + 1e-6f);
}

}  // namespace aiter_like
