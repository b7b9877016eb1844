// The largest of a wave's words. hip/platform/wave_max.h is its twin.
#pragma once

#include <ptx/redux.h>

namespace aiter_like {

AL_DEVICE uint32_t wave_max(uint32_t word) { return ptx::redux_max(word); }

}  // namespace aiter_like
