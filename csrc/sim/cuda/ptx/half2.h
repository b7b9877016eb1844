// Models cuda/ptx/half2.h.
#pragma once

#include <ptx/core.h>
#include <ptx/hopper.h>

namespace aiter_like::ptx {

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
