#include "kernels/norm/norm.h"

namespace aiter_like {

// Measured on an H100.
void launch(const NormParams& p, const Stream& stream) {
  constexpr int kResidentBlocks = AL_ARCH >= 100 && AL_ARCH < 120 ? 1 : 2;  // those spill at 2
  launch_norm<512, 4, kResidentBlocks>(p, stream);
}

}  // namespace aiter_like
