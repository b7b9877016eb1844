#include "kernels/rope/norm_rope.h"

namespace aiter_like {

// Measured on an H100.
void launch(const NormRopeParams& p, const Stream& stream) {
  with_16bit_type(p.parts[0].input.dtype,
                  [&]<class X>(X) { NormRope<X, 128, 4, 4>::launch(p, stream); });
}

}  // namespace aiter_like
