#include "kernels/mla/dispatch.h"
#include "kernels/softmax/merge_splits.h"
#include "kernels/softmax/plan.h"

namespace aiter_like {

MLATile mla_tile(int64_t rows) { return tile_of<PagedKeys>(rows); }
void launch(const PlanParams& p, const Stream& stream) { Plan::launch(p, stream); }
void launch(const MergeSplitsParams& p, const Stream& stream) { MergeSplits::launch(p, stream); }

void launch(const MLAParams& p, const Stream& stream) {
#if AL_HOPPER_KERNELS
  if (!p.schedule.shape.is_narrow && BoxedMLA<bf16>::suits(p)) {
    return with_16bit_type(p.dtype, [&]<class X>(X) { launch_mla_kernel<BoxedMLA<X>>(p, stream); });
  }
#endif
  launch_mla<PagedKeys>(p, stream);
}

}  // namespace aiter_like
