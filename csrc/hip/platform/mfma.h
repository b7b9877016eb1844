// The matrix-core builtins. sim/hip/mfma.h models them, so include this with angle brackets.
#pragma once

#include <conversions.h>

namespace aiter_like::amdgcn {

// c += a b on a tile of 16 x 16 (4 sums in each lane) or 32 x 32 (16 sums). A lane holds 4 values
// of a and of b, or on gfx950 8.
#define AL_MFMA(X, Element, kValues, kSums, builtin)                                            \
  AL_DEVICE Floats<kSums> mfma(X, const Array<uint32_t, kValues / 2>& a,                        \
                               const Array<uint32_t, kValues / 2>& b, const Floats<kSums>& c) { \
    using Operand = Vector<Element, kValues>;                                                   \
    return bit_cast<Floats<kSums>>(builtin(bit_cast<Operand>(a), bit_cast<Operand>(b),          \
                                           bit_cast<Vector<float, kSums>>(c), 0, 0, 0));        \
  }
AL_MFMA(bf16, short, 4, 4, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k)
AL_MFMA(fp16, _Float16, 4, 4, __builtin_amdgcn_mfma_f32_16x16x16f16)
AL_MFMA(bf16, short, 4, 16, __builtin_amdgcn_mfma_f32_32x32x8bf16_1k)
AL_MFMA(fp16, _Float16, 4, 16, __builtin_amdgcn_mfma_f32_32x32x8f16)
#if AL_ARCH == 950
AL_MFMA(bf16, __bf16, 8, 4, __builtin_amdgcn_mfma_f32_16x16x32_bf16)
AL_MFMA(fp16, _Float16, 8, 4, __builtin_amdgcn_mfma_f32_16x16x32_f16)
AL_MFMA(bf16, __bf16, 8, 16, __builtin_amdgcn_mfma_f32_32x32x16_bf16)
AL_MFMA(fp16, _Float16, 8, 16, __builtin_amdgcn_mfma_f32_32x32x16_f16)

// Each lane names four 16-bit values in LDS. Among 16 lanes, value e of lane i is then value i % 4
// of those that lane 4 e + i / 4 named.
AL_DEVICE Array<uint32_t, 2> read_transposed(const void* shared) {
  using InLds = Vector<short, 4> __attribute__((address_space(3)));
  return bit_cast<Array<uint32_t, 2>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((InLds*)shared));
}
#endif
#undef AL_MFMA

}  // namespace aiter_like::amdgcn
