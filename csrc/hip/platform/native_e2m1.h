// gfx950's conversions of the two e2m1 codes in one byte of a word. sim/hip/native_e2m1.h models
// them, so include this with angle brackets.
#pragma once

#include <hip/hip_runtime.h>

#include "kernels/common/basics.h"

namespace aiter_like::amdgcn {

// The values are divided by `power`, of which only the exponent is read.
template <int kByte>
AL_DEVICE uint32_t insert_e2m1_pair(uint32_t codes, float low, float high, float power) {
#if AL_ARCH == 950
  return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, low, high, power, kByte);
#else
  __builtin_unreachable();
#endif
}

// X is bf16 or fp16. The values are multiplied by `power`.
template <class X, int kByte>
AL_DEVICE uint32_t e2m1_pair_to(uint32_t codes, float power = 1) {
#if AL_ARCH == 950
  if constexpr (std::is_same_v<X, bf16>)
    return bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, power, kByte));
  return bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp4(codes, power, kByte));
#else
  __builtin_unreachable();
#endif
}

}  // namespace aiter_like::amdgcn
