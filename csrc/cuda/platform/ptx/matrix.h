// Warp-level matrix instructions, for sm80 and later.
#pragma once

#include "kernels/common/basics.h"

namespace aiter_like::ptx {

AL_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

AL_DEVICE const void* in_global_memory(const void* pointer) {
  return __cvta_global_to_generic(reinterpret_cast<size_t>(pointer));
}

AL_DEVICE Array<uint32_t, 4> load_shared(uint32_t address) {
  Array<uint32_t, 4> r;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
  return r;
}

AL_DEVICE void store_shared(uint32_t address, const Array<uint32_t, 4>& r) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]), "r"(r[1]),
               "r"(r[2]), "r"(r[3])
               : "memory");
}

// Four 8 x 8 tiles of 16-bit values. Lane l names row l % 8 of tile l / 8.
AL_DEVICE Array<uint32_t, 4> ldmatrix(uint32_t row) {
  Array<uint32_t, 4> r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
  return r;
}

AL_DEVICE Array<uint32_t, 4> ldmatrix_transposed(uint32_t row) {
  Array<uint32_t, 4> r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
  return r;
}

// Transposes a word as 2 x 2 bytes.
AL_DEVICE uint32_t swap_middle_bytes(uint32_t word) { return __byte_perm(word, 0, 0x3120); }

// Makes each byte the upper one of 16 bits.
AL_DEVICE Array<uint32_t, 2> spread_bytes(uint32_t word) {
  return {__byte_perm(word, 0, 0x1404), __byte_perm(word, 0, 0x3424)};
}

// c += a b, for a 16 x k and b k x 8. `upper` is two values of row lane / 4; `lower`, 8 rows on.
#define AL_MMA(X, terms, type)                                                                \
  AL_DEVICE void mma(X, float* upper, float* lower, const Array<uint32_t, 4>& a, uint32_t b0, \
                     uint32_t b1) {                                                           \
    asm("mma.sync.aligned.m16n8k" #terms ".row.col.f32." type "." type                        \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                      \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                      \
  }
AL_MMA(bf16, 16, "bf16")
AL_MMA(fp16, 16, "f16")
AL_MMA(fp8, 32, "e4m3")  // sm89 and later. A word is four terms
#undef AL_MMA

}  // namespace aiter_like::ptx
