// Every attention main loop takes a Policy, which is made from the features that it is compiled
// for. Code for any other feature is left out.
#pragma once

#include "kernels/attention/common/format.h"
#include "kernels/attention/common/mask.h"
#include "kernels/attention/common/paged_keys.h"
#include "kernels/attention/common/score_mod.h"

namespace aiter_like {

class SlotKeys;

template <class X, class KernelParams, Features kHas>
struct Policy {
  static constexpr Features kFeatures = kHas;

  using Element = X;  // of the matrix products' operands
  using Params = KernelParams;
  using Keys = std::conditional_t<bool(kHas& kSlotList), SlotKeys, PagedKeys<kHas>>;
  using Mask = aiter_like::Mask<kHas>;
  using ScoreMod = aiter_like::ScoreMod<kHas>;
  using Format = aiter_like::Format<kHas>;
};

// Names a policy's parts inside a kernel.
#define AL_USE_POLICY(Policy)                 \
  using X = typename Policy::Element;         \
  using Params = typename Policy::Params;     \
  using Keys = typename Policy::Keys;         \
  using Mask = typename Policy::Mask;         \
  using ScoreMod = typename Policy::ScoreMod; \
  using Format = typename Policy::Format

}  // namespace aiter_like
