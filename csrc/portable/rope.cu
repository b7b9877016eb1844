#include "kernels/rope/norm_rope.h"

namespace aiter_like {

// Measured on an H200.
void launch(const NormRopeParams& p, const Stream& stream) {
  with_16bit_type(p.parts[0].input.dtype, [&]<class X>(X) {
    constexpr int kBlocks = AL_ARCH == 90 && std::is_same_v<X, bf16> ? 5 : 4;  // fp16 spills at 5
    NormRope<X, 128, 2, kBlocks>::launch(p, stream);
  });
}

}  // namespace aiter_like
