// Models cuda/platform/ptx/permute.h.
#pragma once

#include "kernels/common/basics.h"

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

}  // namespace aiter_like::ptx
