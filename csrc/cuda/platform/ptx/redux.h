// The largest of a warp's words, in one instruction.
#pragma once

#include "kernels/common/basics.h"

namespace aiter_like::ptx {

AL_DEVICE uint32_t redux_max(uint32_t word) { return __reduce_max_sync(~0u, word); }

}  // namespace aiter_like::ptx
