// How a producer warp of Hopper's indexer fills its stages from MXFP4 keys.
//
// A lane takes two keys of a stage. It copies their codes into the upper half of their rows, a few
// stages ahead, and then widens them in place to e4m3 under one scale for each key. So the
// consumers cannot tell the two formats apart.
#pragma once

#include "indexer/sm90/shared.h"
#include "kernels/common/fp4.h"

namespace aiter_like {

template <int kHeads>
class Sm90IndexerFp4Loader {
 public:
  using Shared = Sm90IndexerShared<kHeads>;

  AL_DEVICE Sm90IndexerFp4Loader(const Sm90IndexerParams& p, Shared& shared)
      : p_(p), shared_(shared) {}

  // Every other stage from `key` up to `end`, the first of which is the ring's `nth_stage`.
  AL_DEVICE void load(int request, int key, int end, uint32_t nth_stage) const {
    Array<PendingIndex, kLaneKeys> entries;
    const auto look_up = [&] {
      AL_UNROLL
      for (int i = 0; i < kLaneKeys; ++i)
        entries[i] = key + row(i) < end ? look_up_page(p_, request, key + row(i)) : PendingIndex{};
    };
    look_up();
    const int stages = ceil_div(max(end - key, 0), kStep);
    AL_NO_UNROLL
    for (int n = 0; n < stages + kAhead; ++n) {
      if (n >= kAhead) {
        ptx::wait_for_copies<kAhead - 1>();
        widen_stage((nth_stage + (n - kAhead) * Shared::kProducers) % Shared::kStages);
      }
      if (n < stages) {
        copy_stage(nth_stage + n * Shared::kProducers, key, entries);
        key += kStep;
        look_up();
      }
      ptx::commit_copies();
    }
  }

 private:
  static constexpr int kLaneKeys = Shared::kKeys / kWaveSize, kGroups = kIndexerDim / 32;
  static constexpr int kStep = Shared::kProducers * Shared::kKeys, kAhead = 3;
  static constexpr int kShift = 6;  // of a key's largest group, whose 6 becomes 384
  static_assert(kAhead < Shared::kStages / Shared::kProducers);

  static AL_DEVICE int row(int i) { return i * kWaveSize + lane_id(); }

  AL_DEVICE uint32_t chunk_address(uint32_t stage, int i, int chunk) const {
    return ptx::shared_address(&shared_.keys[stage]) + SmemTileSw128::offset(row(i), chunk);
  }

  AL_DEVICE void copy_stage(uint32_t nth_stage, int key,
                            const Array<PendingIndex, kLaneKeys>& entries) const {
    const uint32_t stage = nth_stage % Shared::kStages;
    shared_.key_barriers[stage].empty.wait(~(nth_stage / Shared::kStages) & 1);
    uint64_t found = 0;
    AL_UNROLL
    for (int i = 0; i < kLaneKeys; ++i) {
      const Place place = place_of(p_, key + row(i), entries[i]);
      found |= uint64_t{ballot(bool(place))} << i * kWaveSize;
      if (!place) continue;
      const char* const codes = p_.quantized.at(place.page, place.row);
      AL_UNROLL
      for (int g = 0; g < kGroups; ++g)
        ptx::copy_16_async(chunk_address(stage, i, kGroups + g), codes + 16 * g, true);
      ptx::copy_4_async(ptx::shared_address(&shared_.scales[stage][row(i)]),
                        p_.scales.at(place.page, place.row, 0));
    }
    const uint32_t boxes = ballot(found >> (lane_id() << p_.log2_box_rows) % Shared::kKeys & 1);
    if (lane_id() == 0) shared_.boxes_found[stage] = boxes;
  }

  // The row of a key that was not found holds anything, and its score is not used.
  AL_DEVICE void widen_stage(uint32_t stage) const {
    AL_UNROLL
    for (int i = 0; i < kLaneKeys; ++i) {
      Array<Array<uint32_t, 4>, kGroups> codes;
      AL_UNROLL
      for (int g = 0; g < kGroups; ++g)
        codes[g] = ptx::load_shared(chunk_address(stage, i, kGroups + g));
      float& scale = shared_.scales[stage][row(i)];
      const Mxfp4KeyScales scales(bit_cast<uint32_t>(scale));
      scale = scales.largest.value() * power_of_two(-kShift);
      AL_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        const float factor = power_of_two(kShift - int(min(scales.gaps >> 8 * g & 0xFF, 64u)));
        const auto table = bit_cast<uint64_t>(
            to_fp8(Floats<8>{0, 0.5, 1, 1.5, 2, 3, 4, 6} * factor, DType::kE4M3));
        AL_UNROLL
        for (int c = 0; c < 2; ++c) {
          Array<uint32_t, 4> bytes;
          AL_UNROLL
          for (int w = 0; w < 4; ++w)
            bytes[w] = signed_bytes(table, codes[g][2 * c + w / 2], w % 2);
          ptx::store_shared(chunk_address(stage, i, 2 * g + c), bytes);
        }
      }
    }
    ptx::fence_async_proxy();
    const uint32_t full = shared_.key_barriers[stage].full.address();
    ptx::mbarrier_arrive(full);
    ptx::mbarrier_arrive(full, lane_id() == 0);  // in the place of TMA
  }

  const Sm90IndexerParams& p_;
  Shared& shared_;
};

}  // namespace aiter_like
