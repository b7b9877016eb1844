#include "kernels/activation/activation.h"

namespace aiter_like {

void launch(const ActivationParams& p, const Stream& stream) {
  GatedActivation<2>::launch(p, stream);
}

}  // namespace aiter_like
