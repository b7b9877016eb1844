// The kernels that run before and after attention, for every attention module.
//
// Both run for a few microseconds, from cold instructions, and wait for memory at each jump over
// code that they do not need. So each has a plain form, for calls without the rare options.
#include "kernels/attention/common/merge_splits.h"
#include "kernels/attention/common/plan.h"

namespace aiter_like {

void launch(const PlanParams& p, const Stream& stream) {
  Plan<true>::suits(p) ? Plan<true>::launch(p, stream) : Plan<false>::launch(p, stream);
}

void launch(const MergeSplitsParams& p, const Stream& stream) {
  with_16bit_type(p.output.partial_dtype, [&]<class T>(T) {
    using Plain = MergeSplits<T, true>;
    Plain::suits(p) ? Plain::launch(p, stream) : MergeSplits<T, false>::launch(p, stream);
  });
}

}  // namespace aiter_like
