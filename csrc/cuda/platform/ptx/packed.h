// Instructions on packed values: bits, bytes and pairs of 16-bit numbers.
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

// The bits of `a` under `mask`, and those of `b` elsewhere. Written out, the compiler would merge
// it with the masks that follow, into more instructions.
AL_DEVICE uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t selected;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(selected) : "r"(mask), "r"(a), "r"(b));
  return selected;
}

// sm80 has no mul.bf16x2.
AL_DEVICE uint32_t mul_bf16x2(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
  return product;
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
