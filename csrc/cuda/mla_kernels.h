// The MLA kernels that NVIDIA GPUs run.
#pragma once

#if AL_HOPPER_KERNELS
#include "sm90/mla_boxed.h"
#include "sm90/mla_gathered.h"
#include "sm90/mla_narrow.h"
#else
#include "kernels/mla/tiled.h"
#endif

namespace aiter_like {

#if AL_HOPPER_KERNELS
template <class X, class Keys, bool kTakesCodes = true>
using NarrowMLA = TransposedMLA<X, Keys, 16, kTakesCodes>;

template <class X, class Keys, bool kTakesCodes = true>
using MiddleMLA = TransposedMLA<X, Keys, 32, kTakesCodes>;

template <class X, class Keys, bool kTakesCodes = true>
using WideMLA = GatheredMLA<X, Keys, kTakesCodes>;
#else
template <class X, class Keys, bool = true>
using NarrowMLA = TiledMLA<X, Keys, 1, 4, 2>;

template <class X, class Keys, bool = true>
using WideMLA = TiledMLA<X, Keys, 2, 4, 1>;

template <class X, class Keys, bool = true>
using MiddleMLA = WideMLA<X, Keys>;
#endif

}  // namespace aiter_like
