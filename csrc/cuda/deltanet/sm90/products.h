// The products of a chunk's step on wgmma: four warps' rows at once, with the left operand in
// registers. Each is one group of wgmmas, and `wait<n>` leaves the latest n groups running.
#pragma once

#include <ptx/hopper.h>

#include "kernels/deltanet/chunk.h"
#include "sm90/pipeline.h"

namespace aiter_like {

template <class X>
struct WarpgroupProducts {
  template <class Tile>
  static AL_DEVICE Descriptor descriptor(const Tile& tile) {
    return {ptx::shared_address(&tile) >> 4 | Tile::kPanelBytes >> 4 << 16};
  }

  template <int kSteps>
  static AL_DEVICE void with_rows(auto& sums, const Array<Array<uint32_t, 4>, kSteps>& a,
                                  const auto& tile, int first_column, bool add) {
    if (add) ptx::pin(sums);
    ptx::wgmma_begin();
    AL_UNROLL
    for (int i = 0; i < kSteps; ++i)
      ptx::wgmma(X{}, sums, a[i], descriptor(tile) + tile.offset(0, first_column + 16 * i),
                 add || i);
    ptx::wgmma_commit();
  }

  static AL_DEVICE void with_columns(auto& sums, const auto& a, const auto& tile) {
    ptx::pin(sums);
    ptx::wgmma_begin();
    AL_UNROLL
    for (int i = 0; i < 2; ++i)
      ptx::wgmma_by_rows(X{}, sums, a[i], descriptor(tile) + tile.offset(16 * i, 0));
    ptx::wgmma_commit();
  }

  template <int kPending>
  static AL_DEVICE void wait(auto& sums) {
    ptx::wgmma_wait<kPending>();
    ptx::pin(sums);
  }

  static AL_DEVICE void publish_writes() { ptx::fence_async_proxy(); }
};

}  // namespace aiter_like
