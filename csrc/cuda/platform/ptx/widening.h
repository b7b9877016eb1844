// Two instructions that widening fp4 takes.
#pragma once

#include "kernels/common/basics.h"

namespace aiter_like::ptx {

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

}  // namespace aiter_like::ptx
