// Models hip/platform/unhoisted.h.
#pragma once

#include "kernels/common/basics.h"

namespace aiter_like {

template <class T>
AL_DEVICE T unhoisted(T value) {
  return value;
}

}  // namespace aiter_like
