// The launches of one call of the gated delta rule. `Kernels<X, kPerChannel>` is a vendor's choice.
// AL_INSTANCES: bf16 fp16
#pragma once

#include "prepare.h"
#include "recurrent.h"
#include "scan.h"

namespace aiter_like {

template <template <class, bool> class Kernels, class X, bool kPerChannel>
void launch_for_gate(const DeltaRuleParams& p, const Stream& stream) {
  using K = Kernels<X, kPerChannel>;
  RecurrentDeltaRule<X, kPerChannel>::launch(p, stream);
  if (!p.plan.max_prompts) return;
  float fused_share = 0;
  if constexpr (requires { typename K::Fused; }) fused_share = K::Fused::share(p, stream);
  // The longest prompt has at least the mean share, and at most all.
  const bool may_fuse = fused_share * p.plan.max_prompts >= 1, may_split = fused_share < 1;
  launch_kernel<PlanChunks>(
      {1}, PlanChunks::Params{p.requests, p.plan, p.most_recurrent, may_fuse ? fused_share : 0},
      stream);
  if constexpr (requires { typename K::Fused; }) {
    if (may_fuse) K::Fused::launch(p, stream);
  }
  if (may_split) K::Save::launch(p, stream), K::Scan::launch(p, stream);
}

template <template <class, bool> class Kernels, class X>
void launch_kernels(const DeltaRuleParams& p, const Stream& stream) {
  if (p.per_channel) return launch_for_gate<Kernels, X, true>(p, stream);
  launch_for_gate<Kernels, X, false>(p, stream);
}

}  // namespace aiter_like
