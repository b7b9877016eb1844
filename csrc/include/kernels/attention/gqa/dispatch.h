// Joins a vendor's table of GQA kernels to the binding. Its `select` file includes this last, after
// it has defined GqaKernels, kPrefillTileRows, kDecodeWaves and kHasSplitKvWarps.
#pragma once

#if AL_INSTANCE == 0
#include "kernels/attention/gqa/list_runs.h"
#endif

namespace aiter_like {

template <>
void launch_in_instance<AL_INSTANCE>(const AttentionParams& p, const Stream& stream) {
  GqaKernels::launch<AL_INSTANCE>(p, stream);
}

#if AL_INSTANCE == 0
// The counter is the call's and not the plan's, since calls on two streams may share a plan.
struct ResetTileCounter {
  static constexpr int kThreads = kWaveSize;

  static AL_DEVICE void run(int* counter) {
    if (threadIdx.x == 0) *counter = 0;
  }
};

AttentionVariant attention_variant() {
  return {kDTypeOf<AL_ELEMENT>, AL_KEY_DIM,   AL_VALUE_DIM,
          kPrefillTileRows,     kDecodeWaves, kHasSplitKvWarps};
}

void launch(const ListRunsParams& p, const Stream& stream) { ListRuns::launch(p, stream); }

void launch(const AttentionParams& p, const Stream& stream) {
  if (p.tile_counter && !p.is_counter_zero)
    launch_kernel<ResetTileCounter>({1}, p.tile_counter, stream);
  launch_in_instance<0>(p, stream);
}
#endif

}  // namespace aiter_like
