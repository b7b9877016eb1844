#include "kernels/deltanet/conv.h"
#include "kernels/deltanet/gated_norm.h"

namespace aiter_like {

void launch(const ConvParams& p, const Stream& stream) {
  with_16bit_type(p.x.dtype, [&]<class X>(X) {
    StartConv<X>::launch(p, stream);
    if (!p.is_decode) ContinueConv<X>::launch(p, stream);
  });
}

void launch(const GatedNormParams& p, const Stream& stream) {
  with_16bit_type(p.x.dtype, [&]<class X>(X) {
    launch_kernel<GatedNorm<X>>({ceil_div(p.rows, GatedNorm<X>::kRows)}, p, stream);
  });
}

}  // namespace aiter_like
