// The matrix-core builtins. sim/hip/mfma.h models them, so include this with angle brackets.
#pragma once

#include <conversions.h>

namespace aiter_like::amdgcn {

using Bf16x4 = Vector<short, 4>;
using Fp16x4 = Vector<_Float16, 4>;
using Bf16x8 = Vector<__bf16, 8>;
using Fp16x8 = Vector<_Float16, 8>;
using Fp8x32 = Vector<int, 8>;

// c += a b on a tile of 16 x 16 (4 sums in each lane) or 32 x 32 (16 sums). fp8 is the GPU's own
// e4m3, and its sums are fp32 too.
#define AL_MFMA(X, Operand, kSums, builtin, ...)                                       \
  AL_DEVICE Floats<kSums> mfma(X, const Array<uint32_t, sizeof(Operand) / 4>& a,       \
                               const Array<uint32_t, sizeof(Operand) / 4>& b,          \
                               const Floats<kSums>& c) {                               \
    return bit_cast<Floats<kSums>>(builtin(bit_cast<Operand>(a), bit_cast<Operand>(b), \
                                           bit_cast<Vector<float, kSums>>(c), 0, 0,    \
                                           0 __VA_OPT__(, ) __VA_ARGS__));             \
  }
AL_MFMA(bf16, Bf16x4, 4, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k)
AL_MFMA(fp16, Fp16x4, 4, __builtin_amdgcn_mfma_f32_16x16x16f16)
AL_MFMA(bf16, Bf16x4, 16, __builtin_amdgcn_mfma_f32_32x32x8bf16_1k)
AL_MFMA(fp16, Fp16x4, 16, __builtin_amdgcn_mfma_f32_32x32x8f16)
AL_MFMA(fp8, int64_t, 4, __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8)
AL_MFMA(fp8, int64_t, 16, __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8)
#if AL_ARCH == 950
AL_MFMA(bf16, Bf16x8, 4, __builtin_amdgcn_mfma_f32_16x16x32_bf16)
AL_MFMA(fp16, Fp16x8, 4, __builtin_amdgcn_mfma_f32_16x16x32_f16)
AL_MFMA(bf16, Bf16x8, 16, __builtin_amdgcn_mfma_f32_32x32x16_bf16)
AL_MFMA(fp16, Fp16x8, 16, __builtin_amdgcn_mfma_f32_32x32x16_f16)
// These take twice the cycles of the other fp8 forms for four times the terms. Format 0 is e4m3,
// and scales that are the constant 0 select the instruction that has none.
AL_MFMA(fp8, Fp8x32, 4, __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4, 0, 0, 0)
AL_MFMA(fp8, Fp8x32, 16, __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4, 0, 0, 0)

// Each lane names 8 bytes of LDS, which hold n values. Among 16 lanes, value e of lane i is then
// value i % n of those that lane (16 e + i) / n named.
AL_DEVICE Array<uint32_t, 2> read_transposed(const fp8* shared) {
  using InLds = Vector<int, 2> __attribute__((address_space(3)));
  return bit_cast<Array<uint32_t, 2>>(__builtin_amdgcn_ds_read_tr8_b64_v2i32((InLds*)shared));
}

template <class X>
AL_DEVICE Array<uint32_t, 2> read_transposed(const X* shared) {
  static_assert(sizeof(X) == 2);
  using InLds = Vector<short, 4> __attribute__((address_space(3)));
  return bit_cast<Array<uint32_t, 2>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((InLds*)shared));
}
#endif
#undef AL_MFMA

}  // namespace aiter_like::amdgcn
