// The MLA kernels that AMD GPUs run. Not measured. gfx942's LDS holds one block of either.
#pragma once

#include "dequantize.h"
#include "kernels/mla/tiled.h"

namespace aiter_like {

template <class X, class Keys, bool = true>
using NarrowMLA = TiledMLA<X, Keys, 1, 4, AL_ARCH == 942 ? 1 : 2, WaveMatrix<X, 4>>;

template <class X, class Keys, bool = true>
using WideMLA = TiledMLA<X, Keys, 4, 2, 1, WaveMatrix<X, 4>>;

template <class X, class Keys, bool = true>
using MiddleMLA = WideMLA<X, Keys>;

}  // namespace aiter_like
