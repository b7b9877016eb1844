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

inline float exponent_alone(float x) { return bit_cast<float>(bit_cast<uint32_t>(x) & 0x7F800000); }

template <bool kUpperHalf>
uint32_t e4m3_pair_to_bf16(uint32_t quantized, float power) {
  const auto [low, high] = __builtin_amdgcn_cvt_pk_f32_fp8(quantized, kUpperHalf);
  return round_pair<__bf16>(low * exponent_alone(power), high * exponent_alone(power));
}

template <int kByte>
uint32_t insert_e2m1_pair(uint32_t codes, float low, float high, float power) {
  const auto code = [&](float x) {
    const float magnitude = std::fmin(std::fabs(x) / exponent_alone(power), 6.f);
    return sim::code_of<1, 1>(magnitude) | std::signbit(x) << 3;
  };
  return (codes & ~(0xFFu << kByte * 8)) | (code(low) | code(high) << 4) << kByte * 8;
}

template <class X, int kByte>
uint32_t e2m1_pair_to(uint32_t codes, float power = 1) {
  const auto bits = [&](uint32_t code) -> uint32_t {
    const float x = sim::magnitude_of<1, 1>(code & 7) * exponent_alone(power) * (code & 8 ? -1 : 1);
    return std::is_same_v<X, bf16> ? sim::to_bf16(x) : sim::to_fp16(x);
  };
  return bits(codes >> kByte * 8) | bits(codes >> (kByte * 8 + 4)) << 16;
}

}  // namespace aiter_like::amdgcn
