// The kernels that run before and after attention, for every attention module.
//
// Both run for a few microseconds, from cold instructions, and wait for memory at each jump over
// code that they do not need. So each has a plain form, for calls without the rare options.
#include "kernels/attention/common/merge_splits.h"
#include "kernels/attention/common/plan.h"

namespace aiter_like {

static bool has_plain_ranges(const auto& p) {
  return !p.requests.has_custom_ranges() && !p.schedule.shape.log2_segment;
}

void launch(const PlanParams& p, const Stream& stream) {
  const bool is_plain = has_plain_ranges(p) && !p.lists.slots;
  is_plain ? Plan<true>::launch(p, stream) : Plan<false>::launch(p, stream);
}

void launch(const MergeSplitsParams& p, const Stream& stream) {
  const bool is_plain = has_plain_ranges(p) && !is_fp8(p.output.out.dtype);
  with_16bit_type(p.output.partial_dtype, [&]<class T>(T) {
    is_plain ? MergeSplits<T, true>::launch(p, stream) : MergeSplits<T, false>::launch(p, stream);
  });
}

}  // namespace aiter_like
