// sim/hip/unhoisted.h models this, so include it with angle brackets. cuda/platform/unhoisted.h is
// its twin.
#pragma once

#include "kernels/common/basics.h"

namespace aiter_like {

// `value`. clang would compute all that follows from it before a loop, and hold that in registers.
template <class T>
AL_DEVICE T unhoisted(T value) {
  asm volatile("" : "+v"(value));
  return value;
}

}  // namespace aiter_like
