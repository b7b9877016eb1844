#include "kernels/experts/dispatch.h"
#if AL_HOPPER_KERNELS
#include "experts/sm90/product.h"
#endif

namespace aiter_like {

#if AL_HOPPER_KERNELS
template <class W>
using Product = Sm90Product<W>;

void launch(const ActivationParams& p, const Stream& stream) {
  GatedActivation<1>::launch<Sm90ActivationBetweenProducts>(p, stream);
}

int log2_most_tile_rows(DType weights) {
  return weights == DType::kE4M3Fnuz ? kLog2PortableTileRows : Sm90ProductShared::kLog2Lines;
}
#else
template <class W>
using Product = PortableProduct<W>;

void launch(const ActivationParams& p, const Stream& stream) {
  GatedActivation<1>::launch(p, stream);
}

int log2_most_tile_rows(DType) { return kLog2PortableTileRows; }
#endif

// From sm90 to sm110, fp8 mma.sync compiles to conversions and fp16 products. sm90's portable build
// has it all the same, so that it can be tested.
void launch(const ProductParams& p, const Stream& stream) {
#if AL_ARCH == 89 || AL_ARCH == 90 || AL_ARCH >= 120
  if (p.b.dtype == kNativeE4M3) return Product<fp8>::launch(p, stream);
#endif
  if (is_fp8(p.b.dtype)) return PortableProduct<fp8, fp16>::launch(p, stream);
  with_16bit_type(p.b.dtype, [&]<class W>(W) { Product<W>::launch(p, stream); });
}

}  // namespace aiter_like
