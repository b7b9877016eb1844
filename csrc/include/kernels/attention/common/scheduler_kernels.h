// The kernels that run before and after attention. Instance 0 of each attention module holds them.
#pragma once

#if AL_INSTANCE == 0
#include "kernels/attention/common/merge_splits.h"
#include "kernels/attention/common/plan.h"

namespace aiter_like {

void launch(const PlanParams& p, const Stream& stream) { Plan::launch(p, stream); }
void launch(const MergeSplitsParams& p, const Stream& stream) { MergeSplits::launch(p, stream); }

}  // namespace aiter_like
#endif
