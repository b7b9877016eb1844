#include "kernels/merge/merge.h"

namespace aiter_like {

void launch(const MergeParams& params, const Stream& stream) { launch_merge(params, stream); }

}  // namespace aiter_like
