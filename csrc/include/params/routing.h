#pragma once

#include "params/common.h"

namespace aiter_like {

constexpr int kMaxRoutedExperts = 1024, kMaxChoices = 32, kMaxExpertGroups = 32;

struct RoutingParams {
  Strided<2> logits;               // [tokens, experts], fp32 or 16-bit
  Strided<1> bias;                 // [experts], fp32 or 16-bit; optional
  Strided<1> is_padding;           // [tokens], bool; optional
  Strided<2> weights, expert_ids;  // [tokens, top_k]: fp32, and int32 or int64
  int tokens, experts, top_k;
  int groups, top_groups;
  FastDiv group_size;
  bool is_softmax, renormalizes;
  float scale;
};

void launch(const RoutingParams& params, const Stream& stream);

}  // namespace aiter_like
