#include "kernels/quantize/gather_quantized.h"
#include "kernels/quantize/group_quant.h"
#include "kernels/quantize/norm_rope_quant.h"

namespace aiter_like {

// Not measured.
void launch(const GroupQuantParams& p, const Stream& stream) { launch_group_quant<256>(p, stream); }

void launch(const GatherQuantizedParams& p, const Stream& stream) {
  GatherQuantized<256, 128, 4>::launch(p, stream);
}

void launch(const NormRopeQuantParams& p, const Stream& stream) {
  with_16bit_type(p.dtype, [&]<class X>(X) {
    NormRopeQuant<X, SubwarpRow<16, 4>, 256, 4, false>::launch(p, stream);
  });
}

}  // namespace aiter_like
