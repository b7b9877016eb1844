#include "params/routing.h"

#include "host/numbers.h"

namespace aiter_like {
namespace {

using enum DType;

AL_OP(moe_route, const TensorView& logits, int64_t top_k, std::string_view scoring,
      const OptionalTensor& bias, int64_t groups, int64_t top_groups, bool renormalize,
      double scale, const OptionalTensor& is_padding, const TensorView& weights,
      const TensorView& expert_ids) {
  const auto [tokens, experts] = check(logits).dims("tokens", "experts");
  check(logits)
      .dtype({kF32, kBF16, kF16})
      .require(experts > 0 && experts <= kMaxRoutedExperts, "have 1 to ", kMaxRoutedExperts,
               " experts, got ", experts.size);
  call.require(scoring == "softmax" || scoring == "sigmoid",
               "scoring must be 'softmax' or 'sigmoid', got '", scoring, "'");
  if (bias) check(*bias).shape({experts}).dtype({kF32, kBF16, kF16});
  call.require(groups > 0 && groups <= kMaxExpertGroups && experts % groups == 0,
               "groups must be from 1 to ", kMaxExpertGroups, " and divide the ", experts.size,
               " experts, got ", groups);
  call.require(top_groups > 0 && top_groups <= groups,
               "top_groups must be from 1 to groups=", groups, ", got ", top_groups);
  const int64_t competing = experts / groups * top_groups;
  call.require(top_k > 0 && top_k <= kMaxChoices && top_k <= competing, "top_k must be from 1 to ",
               kMaxChoices, " and at most the ", competing, " experts that compete, got ", top_k);
  if (is_padding) check(*is_padding).shape({tokens}).dtype({kBool});
  check(weights).shape({tokens, Dim("top_k", top_k)}).dtype({kF32}).writable();
  check(expert_ids).shape_of(weights).dtype(kIndexTypes).writable();
  launch(RoutingParams{.logits = strided<2>(logits),
                       .bias = strided<1>(bias),
                       .is_padding = strided<1>(is_padding),
                       .weights = strided<2>(weights),
                       .expert_ids = strided<2>(expert_ids),
                       .tokens = call.count("tokens", tokens),
                       .experts = int(experts),
                       .top_k = int(top_k),
                       .groups = int(groups),
                       .top_groups = int(top_groups),
                       .group_size = FastDiv::by(experts / groups),
                       .is_softmax = scoring == "softmax",
                       .renormalizes = renormalize,
                       .scale = positive(call, "scale", scale)},
         call.stream());
}

}  // namespace
}  // namespace aiter_like
