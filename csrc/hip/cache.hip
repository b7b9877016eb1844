#include "kernels/cache/fused_mla.h"
#include "kernels/cache/gather.h"

namespace aiter_like {

// Not measured. Subwarps of 16 lanes reduce with DPP alone, and keep four 16-byte loads in flight.
void launch(const FusedMLACacheParams& p, const Stream& stream) {
  with_16bit_type(p.dtype, [&]<class X>(X) {
    if (p.latent_dim <= 512) return FusedMLACache<X, SubwarpRow<16, 4>, 8, 4>::launch(p, stream);
    FusedMLACache<X, SubwarpRow<32, 4>, 8, 2>::launch(p, stream);
  });
}

void launch(const GatherCacheParams& p, const Stream& stream) {
  with_16bit_type(p.out.dtype, [&]<class X>(X) {
    GatherCache<X, SubwarpRow<16, 4>, 256, 4>::launch(p, stream);
  });
}

}  // namespace aiter_like
