#include "kernels/mla/dispatch.h"
#include "kernels/softmax/merge_splits.h"
#include "kernels/softmax/plan.h"

namespace aiter_like {

MLATile mla_tile(int64_t rows) { return tile_of<PagedKeys>(rows); }
void launch(const PlanParams& p, const Stream& stream) { Plan::launch(p, stream); }
void launch(const MergeSplitsParams& p, const Stream& stream) { MergeSplits::launch(p, stream); }

void launch(const MLAParams& p, const Stream& stream) {
#if AL_HOPPER_KERNELS
  const ScheduleShape& shape = p.schedule.shape;
  if (shape.is_narrow ? !p.has_fp8 : BoxedMLA<bf16>::suits(p)) {
    return with_16bit_type(p.dtype, [&]<class X>(X) {
      if (!shape.is_narrow) return launch_mla_kernel<BoxedMLA<X>>(p, stream);
      shape.tile_rows == 16 ? launch_mla_kernel<PlainMLA<X, 16>>(p, stream)
                            : launch_mla_kernel<PlainMLA<X, 32>>(p, stream);
    });
  }
#endif
  launch_mla<PagedKeys>(p, stream);
}

}  // namespace aiter_like
