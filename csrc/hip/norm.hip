#include "kernels/norm/norm.h"

namespace aiter_like {

// Not measured.
void launch(const NormParams& p, const Stream& stream) { launch_norm<512, 4, 1>(p, stream); }

}  // namespace aiter_like
