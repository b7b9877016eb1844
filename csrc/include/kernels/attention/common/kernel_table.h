// Chooses the kernel for a call: that of the first row that has all of the call's features.
//
// A vendor's table is in its `select` file. That is compiled once for each of its AL_INSTANCES, in
// parallel, and each row says which instance holds its kernel. Instance 0 has the entry point.
// AL_LINKS: portable/scheduler.cu
#pragma once

#include "kernels/attention/common/policy.h"

namespace aiter_like {

template <int kInstanceOfRow, template <class> class KernelOfRow, Features kFeaturesOfRow,
          bool kExistsHere = true, Features kNeedsOfRow = 0>
struct Row {
  static constexpr int kInstance = kInstanceOfRow;
  static constexpr Features kFeatures = kFeaturesOfRow, kNeeds = kNeedsOfRow;
  static constexpr bool kExists = kExistsHere;  // for this architecture and head size

  template <class X, class Params, Features kCommon>
  using Kernel = KernelOfRow<Policy<X, Params, kFeatures | kCommon>>;
};

// Each instance defines its own. One that AL_INSTANCES lacks stops the module from loading.
template <int kInstance, class Params>
void launch_in_instance(const Params& p, const Stream& stream);

// All rows also have the features kCommon, and their instances start at kFirstInstance.
template <class X, class Params, Features kCommon, int kFirstInstance, class... Rows>
struct KernelTable {
  template <class Of>
  using KernelOf = typename Of::template Kernel<X, Params, kCommon>;

  // Calls `use` with the first row that `suits`, which is given what the row has and needs.
  static bool find(auto suits, auto use) {
    const auto visit = [&]<class Next>(Next row) {
      if constexpr (Next::kExists) {
        if (suits(Next::kFeatures | kCommon, Next::kNeeds)) return use(row), true;
      }
      return false;
    };
    return (visit(Rows{}) || ...);
  }

  template <int kThisInstance>
  static void launch(const Params& p, const Stream& stream) {
    const auto launch_row = [&]<class Found>(Found) {
      if constexpr (kFirstInstance + Found::kInstance == kThisInstance) {
        KernelOf<Found>::launch(p, stream);
      } else {
        launch_in_instance<kFirstInstance + Found::kInstance>(p, stream);
      }
    };
    const auto suits = [&](Features has, Features needs) {
      return !(p.features & ~has) && !(needs & ~p.features);
    };
    if (!find(suits, launch_row))
      runtime::fail("run attention", "no kernel has this combination of options");
  }
};

// An MLA module has both dtypes. Its instances below 10 are for bf16, and the rest for fp16.
template <class X, class Params, Features kKeySource, class... Rows>
using MlaTableOf = KernelTable<X, Params, kKeySource, std::is_same_v<X, bf16> ? 0 : 10, Rows...>;

}  // namespace aiter_like
