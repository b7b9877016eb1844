#include "kernels/quantize/gather_quantized.h"
#include "kernels/quantize/group_quant.h"
#include "kernels/quantize/norm_rope_quant.h"

namespace aiter_like {

// Measured on an H100.
void launch(const GroupQuantParams& p, const Stream& stream) { launch_group_quant<128>(p, stream); }

void launch(const GatherQuantizedParams& p, const Stream& stream) {
  GatherQuantized<128, 64, 4>::launch(p, stream);
}

// Scattered rows gain from more resident blocks, up to the most that do not spill, and dense rows
// from more registers.
void launch(const NormRopeQuantParams& p, const Stream& stream) {
  using Row = SubwarpRow<16, 4>;
  with_16bit_type(p.dtype, [&]<class X>(X) {
    constexpr int kMostBlocks = AL_ARCH == 90 && std::is_same_v<X, bf16> ? 8 : 6;
    if (p.head_dim != kV4HeadDim) return NormRopeQuant<X, Row, 128, 5, false>::launch(p, stream);
    if (p.paged.slots) return NormRopeQuant<X, Row, 128, kMostBlocks>::launch(p, stream);
    NormRopeQuant<X, Row, 128, 6>::launch(p, stream);
  });
}

}  // namespace aiter_like
