// hip/platform/unhoisted.h is its twin. ptxas needs no such help.
#pragma once

#include "kernels/common/basics.h"

namespace aiter_like {

template <class T>
AL_DEVICE T unhoisted(T value) {
  return value;
}

}  // namespace aiter_like
