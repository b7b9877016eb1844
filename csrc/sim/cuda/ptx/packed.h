// Models cuda/ptx/packed.h.
#pragma once

#include <ptx/core.h>

namespace aiter_like::ptx {

inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const int8_t byte = bytes >> (selectors & 7) * 8;
    picked |= uint32_t{uint8_t(selectors & 8 ? byte >> 7 : byte)} << i * 8;
  }
  return picked;
}

inline uint32_t funnel_shift_left(uint32_t low, uint32_t high) { return high << 1 | low >> 31; }

inline float max_or_nan(float a, float b) {
  return a != a || b != b ? __builtin_nanf("") : a < b ? b : a;
}

inline uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  return (a & mask) | (b & ~mask);
}

inline uint32_t mul_bf16x2(uint32_t a, uint32_t b) {
  const auto high = [](uint32_t pair) { return bit_cast<float>(pair & 0xFFFF0000); };
  return cvt_bf16x2(high(a << 16) * high(b << 16), high(a) * high(b));
}

inline uint32_t mul_f16x2(uint32_t a, uint32_t b) {
  return cvt_f16x2(cvt_f32_f16(a) * cvt_f32_f16(b), cvt_f32_f16(a >> 16) * cvt_f32_f16(b >> 16));
}

inline uint32_t max_abs_bf16x2(uint32_t a, uint32_t b) {
  const auto larger = [&](int shift) {
    const auto magnitude = [&](uint32_t w) { return bit_cast<float>((w >> shift & 0x7FFF) << 16); };
    return std::fmax(magnitude(a), magnitude(b));
  };
  return cvt_bf16x2(larger(0), larger(16)) | ((a ^ b) & 0x80008000);
}

inline uint32_t repeat_half(uint32_t pair, bool is_high) {
  return (is_high ? pair >> 16 : pair & 0xFFFF) * 0x10001;
}

}  // namespace aiter_like::ptx
