#include "kernels/cache/fused_mla.h"
#include "kernels/cache/gather.h"

namespace aiter_like {

// Measured on an H100.
void launch(const FusedMLACacheParams& p, const Stream& stream) {
  with_16bit_type(p.dtype, [&]<class X>(X) {
    if (p.latent_dim <= 512) return FusedMLACache<X, SubwarpRow<32, 2>, 4, 8>::launch(p, stream);
    FusedMLACache<X, SubwarpRow<32, 4>, 4, 4>::launch(p, stream);
  });
}

// Measured on an H200.
void launch(const GatherCacheParams& p, const Stream& stream) {
  with_16bit_type(p.out.dtype,
                  [&]<class X>(X) { GatherCache<X, SubwarpRow<8, 8>, 128, 7>::launch(p, stream); });
}

}  // namespace aiter_like
