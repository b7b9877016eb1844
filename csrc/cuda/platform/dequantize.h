// Quantised values times their scale, rounded to 16 bits. hip/platform/dequantize.h is its twin.
#pragma once

#include <ptx/packed.h>

#include "kernels/common/fp4.h"

namespace aiter_like {

// Calls `use` with a function of the values and their scale.
template <class X, int kCount>
AL_DEVICE void with_dequantizer(const Floats<kCount>& /*scales*/, DType dtype, auto use) {
  // Told that there are only these two, nvcc keeps no registers for a native format that sm80
  // lacks.
  const DType format = dtype == DType::kE4M3 ? DType::kE4M3 : DType::kE4M3Fnuz;
  use([&](const Packed<fp8, 16>& values, float scale) {
    return narrow<X>(from_e4m3(values, format) * scale);
  });
}

// The scale is e8m0 or e4m3, so bf16 holds it.
template <class X>
AL_DEVICE Packed<X, 8> scaled_e2m1(uint32_t codes, float scale, bool /*is_e8m0*/ = false) {
  if constexpr (std::is_same_v<X, fp16>) return narrow<X>(from_e2m1(codes) * scale);
  Packed<X, 8> values = widen_e2m1<X>(codes);
  const uint32_t twice = ptx::permute(bit_cast<uint32_t>(scale), 0, 0x3232);
  for (uint32_t& pair : values.word) pair = ptx::mul_bf16x2(pair, twice);
  return values;
}

}  // namespace aiter_like
