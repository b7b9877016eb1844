// Models hip/conversions.h.
#pragma once

#include "hip/amdgcn.h"
#include "kernels/common/basics.h"

namespace aiter_like::amdgcn {

template <class Element>
uint32_t round_pair(float low, float high) {
  return Element(low).bits | uint32_t{Element(high).bits} << 16;
}

inline Floats<2> multiply_pair(Floats<2> x, float factor) { return {x[0] * factor, x[1] * factor}; }

inline Floats<2> fma_pair(Floats<2> x, float factor, Floats<2> addend) {
  return {std::fma(x[0], factor, addend[0]), std::fma(x[1], factor, addend[1])};
}

inline uint32_t exact_fp16_pair(float low, float high) { return round_pair<_Float16>(low, high); }

template <bool kUpperHalf>
uint32_t e4m3_pair_to_fp16(uint32_t quantized) {
  const auto [low, high] = __builtin_amdgcn_cvt_pk_f32_fp8(quantized, kUpperHalf);
  return round_pair<_Float16>(low, high);
}

template <bool kUpperHalf>
uint32_t e4m3_pair_to_bf16(uint32_t quantized, float power) {
  const auto [low, high] = __builtin_amdgcn_cvt_pk_f32_fp8(quantized, kUpperHalf);
  const float scale = bit_cast<float>(bit_cast<uint32_t>(power) & 0x7F800000);
  return round_pair<__bf16>(low * scale, high * scale);
}

}  // namespace aiter_like::amdgcn
