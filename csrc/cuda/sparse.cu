#include "kernels/mla/dispatch.h"
#include "kernels/softmax/merge_splits.h"
#include "kernels/softmax/plan.h"
#include "kernels/sparse/slot_keys.h"

namespace aiter_like {

MLATile mla_tile(int64_t rows) { return tile_of<SlotKeys>(rows); }
void launch(const PlanParams& p, const Stream& stream) { Plan::launch(p, stream); }
void launch(const SparseMLAParams& p, const Stream& stream) { launch_mla<SlotKeys>(p, stream); }
void launch(const MergeSplitsParams& p, const Stream& stream) { MergeSplits::launch(p, stream); }

}  // namespace aiter_like
