// The MLA kernels that AMD GPUs run. Not measured. gfx942's LDS holds one block of either.
#pragma once

#include "mla_listed.h"

namespace aiter_like {

template <class X, class Keys, bool = true>
using NarrowMLA = TiledMLA<X, Keys, 1, 4, AL_ARCH == 942 ? 1 : 2, WaveMatrix<X, 4>>;

template <class X, class Keys, bool = true>
using WideMLA = ListedMLA<X, Keys, AL_ARCH == 942 ? 1 : 2>;

template <class X, class Keys, bool = true>
using MiddleMLA = WideMLA<X, Keys>;

}  // namespace aiter_like
