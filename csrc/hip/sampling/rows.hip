#include "kernels/sampling/rewrite.h"
#include "kernels/sampling/speculate.h"

namespace aiter_like {

void launch(const RewriteParams& p, const Stream& stream) { Rewrite<2>::launch(p, stream); }

void launch(const SpeculateParams& p, const Stream& stream) { launch_speculation<256>(p, stream); }

}  // namespace aiter_like
