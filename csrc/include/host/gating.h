// The activations, by the names that ops take.
#pragma once

#include "host/numbers.h"
#include "params/activation.h"

namespace aiter_like {

inline Gating checked_gating(const Call& call, std::string_view name, std::optional<double> alpha,
                             std::optional<double> limit, bool is_interleaved) {
  const bool is_oai = name == "swigluoai", is_sigmoid = is_oai || name == "silu";
  call.require(is_sigmoid || name == "gelu" || name == "gelu_tanh",
               "activation must be 'silu', 'gelu', 'gelu_tanh' or 'swigluoai', got '", name, "'");
  call.require(is_sigmoid || !alpha, "alpha must be None for the activation '", name, "'");
  return {.kind = is_sigmoid       ? Gating::kSigmoid
                  : name == "gelu" ? Gating::kGelu
                                   : Gating::kGeluTanh,
          .alpha = positive(call, "alpha", alpha.value_or(is_oai ? 1.702 : 1)),
          .limit = limit    ? positive(call, "limit", *limit)
                   : is_oai ? 7
                            : INFINITY,
          .up_offset = float(is_oai),
          .is_interleaved = is_interleaved};
}

// The rule of `dynamic_per_group_scaled_quant`.
inline ScaleRule group_scale_rule(DType quantized, bool is_power_of_two = false) {
  return ScaleRule::for_dtype(quantized, 1e-10f, is_power_of_two);
}

}  // namespace aiter_like
