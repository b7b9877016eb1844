#include "kernels/sampling/sample.h"

namespace aiter_like {

// The large kernels have a file each, which compile side by side on a first call.
void launch(const SampleParams& p, const Stream& stream) {
  launch_draws<Sample<(AL_ARCH < 90 ? 1 : 2)>>(p, stream);  // two blocks would spill before Hopper
}

}  // namespace aiter_like
