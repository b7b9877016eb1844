#include "kernels/activation/activation.h"

namespace aiter_like {

// Measured on an H200.
void launch(const ActivationParams& p, const Stream& stream) {
  const bool is_small = p.rows * p.row_runs.divisor <= 1024 * stream.compute_units;
  is_small ? GatedActivation<1>::launch(p, stream) : GatedActivation<2>::launch(p, stream);
}

}  // namespace aiter_like
