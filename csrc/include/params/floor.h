// The benchmarks' lower bound: a kernel that only moves bytes.
#pragma once

#include "params/common.h"

namespace aiter_like {

struct MoveBytesParams {
  const float* source;
  float* destination;
  int64_t reads, writes;  // in 16-byte units
};

void launch(const MoveBytesParams& params, const Stream& stream);

}  // namespace aiter_like
