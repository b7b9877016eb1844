#include "kernels/rope/norm_rope.h"

namespace aiter_like {

// Measured on an H200.
void launch(const NormRopeParams& p, const Stream& stream) {
  with_16bit_type(p.parts[0].input.dtype,
                  [&]<class X>(X) { NormRope<X, 128, 2, 5>::launch(p, stream); });
}

}  // namespace aiter_like
