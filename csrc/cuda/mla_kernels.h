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
template <class X, class Keys>
using NarrowMLA = TransposedMLA<X, Keys, 16>;

template <class X, class Keys>
using MiddleMLA = TransposedMLA<X, Keys, 32>;

template <class X, int kRows>
using PlainMLA = TransposedMLA<X, PagedKeys, kRows, false>;

template <class X, class Keys>
using WideMLA = GatheredMLA<X, Keys>;
#else
template <class X, class Keys>
using NarrowMLA = TiledMLA<X, Keys, 1, 4, 2>;

template <class X, class Keys>
using WideMLA = TiledMLA<X, Keys, 2, 4, 1>;

template <class X, class Keys>
using MiddleMLA = WideMLA<X, Keys>;
#endif

}  // namespace aiter_like
