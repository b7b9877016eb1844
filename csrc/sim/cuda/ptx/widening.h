// Models cuda/ptx/widening.h.
#pragma once

#include <ptx/core.h>

namespace aiter_like::ptx {

inline uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  return (a & mask) | (b & ~mask);
}

inline uint32_t mul_bf16x2(uint32_t a, uint32_t b) {
  const auto high = [](uint32_t pair) { return bit_cast<float>(pair & 0xFFFF0000); };
  return cvt_bf16x2(high(a << 16) * high(b << 16), high(a) * high(b));
}

}  // namespace aiter_like::ptx
