// Quantisation to fp8 or int8 under a scale computed from the data.
#pragma once

#include "kernels/common/fp8.h"
#include "params/scaling.h"

namespace aiter_like {

struct DynamicScale {
  float value;

  AL_DEVICE DynamicScale(float amax, const ScaleRule& rule)
      : value(fminf(fmaxf(amax, rule.least_amax), __FLT_MAX__) * rule.reciprocal_max) {
    if (rule.rounds_up) {
      value = bit_cast<float>((bit_cast<uint32_t>(value) + 0x7FFFFF) & 0x7F800000);
    }
  }

  AL_DEVICE float reciprocal() const { return 1.f / value; }

  // As fp32, or a power of two as its e8m0 byte.
  AL_DEVICE void store_as(DType dtype, void* to) const {
    if (dtype == DType::kF32) {
      *static_cast<float*>(to) = value;
    } else {
      *static_cast<uint8_t*>(to) = bit_cast<uint32_t>(value) >> 23;
    }
  }
};

// `dtype` is int8 or an fp8 format. Rounds to nearest even and saturates; int8 turns NaN into 0.
template <int kCount>
AL_DEVICE Packed<fp8, kCount> to_quantized(const Floats<kCount>& x, DType dtype) {
  if (dtype != DType::kI8) return to_fp8(x, dtype);
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the integer in the low bits
  Packed<fp8, kCount> quantized{};
  AL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const float clamped = x[i] == x[i] ? fminf(fmaxf(x[i], -127.f), 127.f) : 0.f;
    quantized.word[i / 4] |= (bit_cast<uint32_t>(clamped + kRounder) & 0xFF) << i % 4 * 8;
  }
  return quantized;
}

}  // namespace aiter_like
