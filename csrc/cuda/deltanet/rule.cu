#include "kernels/deltanet/dispatch.h"
#if AL_HOPPER_KERNELS
#include "deltanet/sm90/fused.h"
#endif

namespace aiter_like {

template <class X, bool kPerChannel>
struct DeltaKernels {
  static constexpr int kHeadGateBlocks = AL_ARCH < 90 ? 4 : 5;  // 5 spills on sm80
  using Save = SaveChunks<X, kPerChannel, kPerChannel ? 2 : kHeadGateBlocks>;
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
