// A chunk's products on wgmma, for four warps' rows at once. Each is one group of wgmmas, and
// `wait<n>` leaves the latest n groups running.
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

  // All 64 rows by all, since that takes fewer instructions than to find the squares apart.
  static AL_DEVICE RowProducts<X> of_inputs(const QueriesAndKeys<X>& inputs, int wave,
                                            auto meanwhile) {
    ptx::Accumulator<2 * kChunkTokens> all;
    ptx::wgmma_begin();
    AL_UNROLL
    for (int c = 0; c < kMaxKeyDim; c += 16) {
      const uint64_t rows = descriptor(inputs) + inputs.offset(0, c);
      ptx::wgmma(X{}, all, rows, rows, c > 0);
    }
    ptx::wgmma_commit();
    meanwhile();
    wait<0>(all);
    RowProducts<X> sums{};
    AL_UNROLL
    for (int r = 0; r < 2; ++r) {
      AL_UNROLL
      for (int i = 0; i < 8; ++i) sums.with_keys[r][i] = all[r][i];
      AL_UNROLL
      for (int i = 2 * r; i < 2 * r + 2; ++i) {  // the others are never on the diagonal
        sums.with_own[r][i] = wave < 2 ? (wave == 0 ? all[r][i] : all[r][4 + i])
                                       : (wave == 2 ? all[r][8 + i] : all[r][12 + i]);
      }
    }
    return sums;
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

  // Keeps work on them from moving across this point.
  static AL_DEVICE void hold(auto& sums) { ptx::pin(sums); }

  static AL_DEVICE void publish_writes() { ptx::fence_async_proxy(); }
};

}  // namespace aiter_like
