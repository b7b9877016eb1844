// The largest of a wave's words. cuda/platform/wave_max.h is its twin.
#pragma once

#include "kernels/common/reduce.h"

namespace aiter_like {

AL_DEVICE uint32_t wave_max(uint32_t word) { return wave_reduce(word, Max{}); }

}  // namespace aiter_like
