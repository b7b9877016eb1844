#include "kernels/deltanet/dispatch.h"

namespace aiter_like {

// The counts of resident blocks are those that LDS has room for, and have not been tuned.
template <class X, bool kPerChannel>
struct DeltaKernels {
  using Save = SaveChunks<X, kPerChannel, WaveProducts<X>, AL_ARCH == 950 || !kPerChannel ? 2 : 1>;
  using Scan = ScanChunks<X, kPerChannel, WaveProducts<X>, 1, 1>;
};

template <>
void launch_delta_rule<AL_INSTANCE>(const DeltaRuleParams& p, const Stream& stream) {
  launch_kernels<DeltaKernels, AL_INSTANCE>(p, stream);
}

}  // namespace aiter_like
