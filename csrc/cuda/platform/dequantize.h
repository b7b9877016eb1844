// 16 e4m3 values times their scale, rounded to 16 bits. hip/platform/dequantize.h is its twin.
#pragma once

#include "kernels/common/fp8.h"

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

}  // namespace aiter_like
