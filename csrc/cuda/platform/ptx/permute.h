// Instructions for converting four-bit values.
#pragma once

#include "kernels/common/basics.h"

namespace aiter_like::ptx {

// Picks four bytes by the four low nibbles of `selectors`: 0 to 3 name those of `low`, and 4 to 7
// those of `high`. With 8 added, the byte is filled with its sign.
AL_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selectors));
  return picked;
}

// The high word of the two, shifted left by one.
AL_DEVICE uint32_t funnel_shift_left(uint32_t low, uint32_t high) {
  uint32_t shifted;
  asm("shf.l.wrap.b32 %0, %1, %2, 1;" : "=r"(shifted) : "r"(low), "r"(high));
  return shifted;
}

AL_DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

}  // namespace aiter_like::ptx
