#include "kernels/experts/dispatch.h"

namespace aiter_like {

void launch(const ActivationParams& p, const Stream& stream) {
  GatedActivation<1>::launch(p, stream);
}

int log2_most_tile_rows(DType) { return kLog2PortableTileRows; }

void launch(const ProductParams& p, const Stream& stream) {
  if (p.b.dtype == kNativeE4M3) return PortableProduct<fp8>::launch(p, stream);
  if (is_fp8(p.b.dtype)) return PortableProduct<fp8, fp16>::launch(p, stream);
  with_16bit_type(p.b.dtype, [&]<class W>(W) { PortableProduct<W>::launch(p, stream); });
}

}  // namespace aiter_like
