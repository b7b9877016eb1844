// Pairs of 16-bit values, on their way to wgmma.
#pragma once

#include "kernels/common/basics.h"

namespace aiter_like::ptx {

// Keeps the compiler from computing a left operand after this point.
AL_DEVICE void pin(Array<uint32_t, 4>& a) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

AL_DEVICE uint32_t mul_f16x2(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

// Of each half, the larger magnitude, with either sign. NaN is passed over.
AL_DEVICE uint32_t max_abs_bf16x2(uint32_t a, uint32_t b) {
  uint32_t larger;
  asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  return larger;
}

// One half of a word in both halves. As an operand of mul_f16x2, that costs no instruction.
AL_DEVICE uint32_t repeat_half(uint32_t pair, bool is_high) {
  uint32_t low, high;
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; mov.b32 %0, {l, l}; mov.b32 %1, {h, h}; }"
      : "=r"(low), "=r"(high)
      : "r"(pair));
  return is_high ? high : low;
}

}  // namespace aiter_like::ptx
