// Conversions and products of two values at once. sim/hip/conversions.h models them, so include
// this with angle brackets. The first value is in the low bits.
#pragma once

#include <hip/hip_runtime.h>

#include "kernels/common/basics.h"

namespace aiter_like::amdgcn {

template <class T, int kCount>
using Vector __attribute__((ext_vector_type(kCount))) = T;

// Written as two conversions, a pair is taken apart where branches meet, and joined again.
template <class Element>
AL_DEVICE uint32_t round_pair(float low, float high) {
  return bit_cast<uint32_t>(
      __builtin_convertvector(Vector<float, 2>{low, high}, Vector<Element, 2>));
}

AL_DEVICE Floats<2> multiply_pair(Floats<2> x, float factor) {
  return bit_cast<Floats<2>>(Vector<float, 2>{x[0], x[1]} * factor);
}

AL_DEVICE Floats<2> fma_pair(Floats<2> x, float factor, Floats<2> addend) {
  using Pair = Vector<float, 2>;
  return bit_cast<Floats<2>>(__builtin_elementwise_fma(Pair{x[0], x[1]}, Pair{factor, factor},
                                                       Pair{addend[0], addend[1]}));
}

// For values that fp16 holds exactly.
AL_DEVICE uint32_t exact_fp16_pair(float low, float high) {
  return bit_cast<uint32_t>(__builtin_amdgcn_cvt_pkrtz(low, high));
}

// Two fp8 values of the hardware's own format, which fp16 holds exactly.
template <bool kUpperHalf>
AL_DEVICE uint32_t e4m3_pair_to_fp16(uint32_t quantized) {
#if AL_ARCH == 950
  return bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(quantized, 1.f, kUpperHalf));
#else
  const auto pair = __builtin_amdgcn_cvt_pk_f32_fp8(quantized, kUpperHalf);
  return exact_fp16_pair(pair[0], pair[1]);
#endif
}

#if AL_ARCH == 950
// Two fp8 values times `power`, of which only the exponent is read.
template <bool kUpperHalf>
AL_DEVICE uint32_t e4m3_pair_to_bf16(uint32_t quantized, float power) {
  return bit_cast<uint32_t>(
      __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(quantized, power, kUpperHalf));
}
#endif

// ---- gfx950's conversions of the two e2m1 codes in one byte of a word.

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
