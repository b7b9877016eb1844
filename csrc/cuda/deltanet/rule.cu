#include "kernels/deltanet/dispatch.h"
#if AL_HOPPER_KERNELS
#include "deltanet/sm90/in_turns.h"
#include "deltanet/sm90/pipelined.h"
#endif

namespace aiter_like {

template <class X, bool kPerChannel>
struct DeltaKernels {
#if AL_HOPPER_KERNELS
  using Products = WarpgroupProducts<X>;
  using Fused = std::conditional_t<kPerChannel, ChunksInTurns<X>, PipelinedChunks<X>>;
#else
  using Products = WaveProducts<X>;
#endif
  using Save = SaveChunks<X, kPerChannel, Products, kPerChannel ? 2 : 4>;
  using Scan = ScanChunks<X, kPerChannel, Products, AL_HOPPER_KERNELS ? 3 : 2, 1>;
};

template <>
void launch_delta_rule<AL_INSTANCE>(const DeltaRuleParams& p, const Stream& stream) {
  launch_kernels<DeltaKernels, AL_INSTANCE>(p, stream);
}

}  // namespace aiter_like
