#include "kernels/deltanet/dispatch.h"
#if AL_HOPPER_KERNELS
#include "deltanet/sm90/fused.h"
#endif

namespace aiter_like {

template <class X, bool kPerChannel>
struct DeltaKernels {
  using Save = SaveChunks<X, kPerChannel, kPerChannel ? 2 : 5>;
#if AL_HOPPER_KERNELS
  using Scan = ScanChunks<X, kPerChannel, WarpgroupProducts<X>, 3, 1>;
  using Fused = FusedChunks<X, kPerChannel>;
#else
  using Scan = ScanChunks<X, kPerChannel, WaveProducts<X>, 2, 1>;
#endif
};

template <>
void launch_delta_rule<AL_INSTANCE>(const DeltaRuleParams& p, const Stream& stream) {
  launch_kernels<DeltaKernels, AL_INSTANCE>(p, stream);
}

}  // namespace aiter_like
