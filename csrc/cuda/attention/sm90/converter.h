// The warpgroup of Hopper's prefill that widens fp8 tiles to fp16, between the producer and the
// consumers. Each of its warps follows one of the producer's.
#pragma once

#include "attention/sm90/shared.h"

namespace aiter_like {

template <class Shared>
class Sm90PrefillConverter {
 public:
  explicit AL_DEVICE Sm90PrefillConverter(Shared& shared) : shared_(shared) {}

  // In the producer's order: a tile's keys, then the values of the tile before.
  AL_DEVICE void run() {
    for (uint32_t tile = 0;; ++tile) {
      const uint32_t stage = tile % kStages;
      shared_.first_landed(stage, warp_).wait(tile / kStages % 2);
      const bool is_end = ballot(lane_id() == 0 && shared_.is_end[stage][warp_]);
      if constexpr (Shared::Keys::kIsWidened) {
        if (!is_end) widen(shared_.keys[stage], shared_.keys_barriers[stage]);
        if (tile > 0) {
          const uint32_t previous = (tile - 1) % kStages;
          shared_.values_barriers[previous].landed[warp_].wait((tile - 1) / kStages % 2);
          widen(shared_.values[previous], shared_.values_barriers[previous]);
        }
      } else if (!is_end) {
        widen(shared_.values[stage], shared_.values_barriers[stage]);
      }
      if (is_end) return;
    }
  }

 private:
  static constexpr int kStages = Shared::kStages;
  static constexpr int kWarpKeys = Shared::kWarpKeys, kSideBySide = kWaveSize / kWarpKeys;

  // A lane fills its own row of one subtile from 64 bytes, so any 8 lanes cover all banks. Going
  // from left to right, it overwrites only what has been read.
  template <class Tile>
  AL_DEVICE void widen(Tile& tile, StageBarriers& barriers) const {
    const uint32_t mine =
        tile.address() + SmemTileSw128::offset(warp_ * kWarpKeys + lane_id() % kWarpKeys, 0);
    AL_NO_UNROLL
    for (int first = 0; first < Tile::kSubtiles; first += kSideBySide) {
      const uint32_t subtile = first + lane_id() / kWarpKeys;
      const uint32_t from =
          (mine ^ subtile % 2 * 64) + Tile::kLandingOffset + subtile / 2 * Tile::kSubtileBytes;
      const uint32_t to = mine + subtile * Tile::kSubtileBytes;
      Array<Array<uint32_t, 4>, 4> chunks;
      AL_UNROLL
      for (int i = 0; i < 4; ++i) chunks[i] = ptx::load_shared(from ^ i * 16);
      if (kSideBySide > 1) sync_wave();
      AL_UNROLL
      for (int i = 0; i < 8; ++i) {
        const auto low = ptx::cvt_f16x2_e4m3x2(chunks[i / 2][i % 2 * 2]);
        const auto high = ptx::cvt_f16x2_e4m3x2(chunks[i / 2][i % 2 * 2 + 1]);
        ptx::store_shared(to ^ i * 16, {low[0], low[1], high[0], high[1]});
      }
    }
    ptx::fence_async_proxy();
    barriers.full.arrive_as_warp();
  }

  Shared& shared_;
  const int warp_ = uniform(wave_id() % Shared::kProducerWarps);
};

}  // namespace aiter_like
