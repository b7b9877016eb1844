#include "kernels/sampling/rewrite.h"

namespace aiter_like {

void launch(const RewriteParams& p, const Stream& stream) {
  Rewrite<(AL_ARCH < 90 ? 1 : 2)>::launch(p, stream);  // two blocks would spill before Hopper
}

}  // namespace aiter_like
