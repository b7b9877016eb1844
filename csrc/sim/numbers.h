// Narrow floating-point formats, converted from their definitions. This shares nothing with the
// kernels' own software conversions, so each checks the other.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace sim {

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// The magnitude of a code with no sign bit, as if every code were a finite number.
template <int kMantissa, int kBias>
float magnitude_of(uint32_t code) {
  constexpr float kSubnormalStep = 1.f / (1 << (kBias + kMantissa - 1));
  if (code >> kMantissa == 0) return code * kSubnormalStep;
  return std::bit_cast<float>((code << (23 - kMantissa)) + ((127 - kBias) << 23));
}

// The nearest such code, ties to even. A magnitude past the format gives a code past it.
template <int kMantissa, int kBias>
uint32_t code_of(float magnitude) {
  constexpr int kDropped = 23 - kMantissa;
  if (magnitude < magnitude_of<kMantissa, kBias>(1 << kMantissa)) {
    return std::lrint(magnitude / magnitude_of<kMantissa, kBias>(1));
  }
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127 - kBias) << 23);
  return (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

inline float from_fp16(uint16_t bits) {
  const uint32_t code = bits & 0x7FFF;
  const float value = code > 0x7C00 ? NAN : code == 0x7C00 ? INFINITY : magnitude_of<10, 15>(code);
  return bits >> 15 ? -value : value;
}

inline uint16_t to_fp16(float value) {
  if (value != value) return 0x7FFF;
  const uint32_t code = code_of<10, 15>(std::fabs(value));
  return (code < 0x7C00 ? code : 0x7C00) | std::signbit(value) << 15;
}

inline float from_e4m3(uint8_t code, bool fnuz) {
  if (fnuz ? code == 0x80 : (code & 0x7F) == 0x7F) return NAN;
  const float value = fnuz ? magnitude_of<3, 8>(code & 0x7F) : magnitude_of<3, 7>(code & 0x7F);
  return code >> 7 ? -value : value;
}

// Without `saturate`, an overflow gives NaN.
inline uint8_t to_e4m3(float value, bool fnuz, bool saturate) {
  const uint32_t largest = fnuz ? 0x7F : 0x7E, nan = fnuz ? 0x80 : 0x7F;
  if (value != value) return nan;
  uint32_t code = fnuz ? code_of<3, 8>(std::fabs(value)) : code_of<3, 7>(std::fabs(value));
  if (code > largest && !saturate) return nan;
  if (code > largest) code = largest;
  return fnuz && code == 0 ? 0 : code | std::signbit(value) << 7;
}

// An overflow saturates.
inline uint8_t to_e5m2(float value) {
  if (value != value) return 0x7F;
  const uint32_t code = code_of<2, 15>(std::fabs(value));
  return (code < 0x7B ? code : 0x7B) | std::signbit(value) << 7;
}

// Subnormals become zero, as in the GPUs' approximate instructions.
inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }

}  // namespace sim
