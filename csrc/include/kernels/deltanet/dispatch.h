// The launches of one call of the gated delta rule. `Kernels<X, kPerChannel>` is a vendor's choice.
// AL_INSTANCES: bf16 fp16
#pragma once

#include "prepare.h"
#include "recurrent.h"
#include "scan.h"
#include "wave_products.h"

namespace aiter_like {

template <template <class, bool> class Kernels, class X, bool kPerChannel>
void launch_for_gate(const DeltaRuleParams& p, const Stream& stream) {
  using K = Kernels<X, kPerChannel>;
  const StateBatch& all = p.requests;
  const int heads = p.value_heads.divisor;
  if (!all.qo_indptr && !all.num_accepted && !all.checkpoints && p.state.dtype == DType::kF32) {
    if (int64_t{all.batch} * heads < stream.compute_units)
      return RecurrentDeltaRule<X, kPerChannel, true, 2>::launch(p, stream);
    return RecurrentDeltaRule<X, kPerChannel, true>::launch(p, stream);
  }
  RecurrentDeltaRule<X, kPerChannel, false>::launch(p, stream);
  if (!p.plan.max_prompts) return;
  float slack = 0;
  if constexpr (requires { typename K::Fused; }) slack = K::Fused::slack(p);
  if (slack * p.plan.max_prompts * heads < stream.compute_units) slack = 0;  // too few blocks
  launch_kernel<PlanChunks>(
      {1}, PlanChunks::Params{all, p.plan, p.most_recurrent, heads, stream.compute_units, slack},
      stream);
  if constexpr (requires { typename K::Fused; }) {
    const int64_t blocks =
        std::min<int64_t>(int64_t{p.plan.max_prompts} * heads, stream.compute_units);
    if (slack > 0) K::Fused::launch(p, blocks, stream);
  }
  K::Save::launch(p, stream);
  K::Scan::launch(p, stream);
}

template <template <class, bool> class Kernels, class X>
void launch_kernels(const DeltaRuleParams& p, const Stream& stream) {
  if (p.per_channel) return launch_for_gate<Kernels, X, true>(p, stream);
  launch_for_gate<Kernels, X, false>(p, stream);
}

}  // namespace aiter_like
