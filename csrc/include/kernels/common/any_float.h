// Scattered numbers whose dtype only the run knows.
#pragma once

#include "kernels/common/packed.h"

namespace aiter_like {

// The values at `address(i)`, which are fp32, bf16 or fp16. All the loads are in flight together.
template <int kCount>
AL_DEVICE Floats<kCount> load_any_floats(DType dtype, auto address) {
  Floats<kCount> values;
  const auto fetch = [&]<class T>(T) {
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = widen(*reinterpret_cast<const T*>(address(i)));
  };
  dtype == DType::kF32 ? fetch(float{}) : dtype == DType::kBF16 ? fetch(bf16{}) : fetch(fp16{});
  return values;
}

}  // namespace aiter_like
