// Models cuda/ptx/tanh.h, without its error.
#pragma once

#include <cmath>

namespace aiter_like::ptx {

inline float tanh(float x) { return std::tanh(x); }

}  // namespace aiter_like::ptx
