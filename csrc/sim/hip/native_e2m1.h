// Models hip/platform/native_e2m1.h.
#pragma once

#include "hip/amdgcn.h"
#include "kernels/common/basics.h"

namespace aiter_like::amdgcn {

inline float exponent_alone(float x) { return bit_cast<float>(bit_cast<uint32_t>(x) & 0x7F800000); }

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
