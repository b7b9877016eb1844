#include "kernels/routing/route.h"

namespace aiter_like {

void launch(const RoutingParams& p, const Stream& stream) {
  if (p.experts <= 8 && p.top_groups == p.groups) return Route<8>::launch(p, stream);
  if (p.experts <= 128) return Route<128>::launch(p, stream);
  if (p.experts <= 256) return Route<256>::launch(p, stream);
  if (p.experts <= 512) return Route<512>::launch(p, stream);
  Route<kMaxRoutedExperts>::launch(p, stream);
}

}  // namespace aiter_like
