#include "kernels/sampling/speculate.h"

namespace aiter_like {

void launch(const SpeculateParams& p, const Stream& stream) { launch_speculation<128>(p, stream); }

}  // namespace aiter_like
