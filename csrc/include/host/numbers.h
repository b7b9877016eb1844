// Checks of the scales and other numbers that kernels take in fp32.
#pragma once

#include <cmath>

#include "host/call.h"
#include "params/scaling.h"

namespace aiter_like {

inline float positive(const Call& call, const char* name, double value) {
  call.require(is_scale(float(value)), name, " must be positive and finite in float32, got ",
               value);
  return float(value);
}

inline float not_negative(const Call& call, const char* name, double value) {
  call.require(value >= 0 && std::isfinite(float(value)), name,
               " must be at least 0 and finite in float32, got ", value);
  return float(value);
}

// Values are divided by `scale`, if there is one.
inline StaticScale divided_by(const Call& call, const OptionalTensor& scale) {
  if (!scale) return {};
  check(*scale).one_element().dtype({DType::kF32});
  return {.divisor = scale->as<float>(),
          .bad_divisor =
              call.fault(*scale, "is not positive and finite; what it scales was not written")};
}

}  // namespace aiter_like
