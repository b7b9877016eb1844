// The hardware's tanh.
#pragma once

#include "kernels/common/basics.h"

namespace aiter_like::ptx {

// PTX promises a relative error of 2^-11. An H200's is at most 1.2e-5.
AL_DEVICE float tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace aiter_like::ptx
