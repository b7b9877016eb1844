// MXFP4 keys in Hopper's indexer.
//
// A producer copies a key's codes into the upper half of its row of a stage. They are then widened
// in place to e4m3, under one scale for each key. In decode the consumer does that, as two warps
// could not keep up with memory. For more tokens the consumers are busy, and the producer does it.
#pragma once

#include "indexer/sm90/shared.h"
#include "kernels/common/fp4.h"

namespace aiter_like {

constexpr int kMxfp4KeyGroups = kIndexerDim / 32;

// Widens kCount groups of a key. The lanes that share the key are in one warp. The row of a key
// that was not found holds anything, and its score is not used.
template <int kCount>
AL_DEVICE void widen_mxfp4_key(SmemTileSw128& keys, int row, int first_group, float& scale) {
  constexpr int kShift = 6;  // of the key's largest group, whose 6 becomes 384
  const auto address = [&](int chunk) {
    return ptx::shared_address(&keys) + keys.offset(row, chunk);
  };
  Array<Array<uint32_t, 4>, kCount> codes;
  AL_UNROLL
  for (int g = 0; g < kCount; ++g)
    codes[g] = ptx::load_shared(address(kMxfp4KeyGroups + first_group + g));
  const Mxfp4KeyScales scales(bit_cast<uint32_t>(scale));
  if (kCount < kMxfp4KeyGroups) sync_wave();
  if (first_group == 0) scale = scales.largest.value() * power_of_two(-kShift);
  AL_UNROLL
  for (int g = 0; g < kCount; ++g) {
    const int gap = min(scales.gaps >> 8 * (first_group + g) & 0xFF, 64u);
    const auto magnitudes = Floats<8>{0, 0.5, 1, 1.5, 2, 3, 4, 6} * power_of_two(kShift - gap);
    const auto table = bit_cast<uint64_t>(to_fp8(magnitudes, DType::kE4M3));
    AL_UNROLL
    for (int c = 0; c < 2; ++c) {
      Array<uint32_t, 4> bytes;
      AL_UNROLL
      for (int w = 0; w < 4; ++w) bytes[w] = signed_bytes(table, codes[g][2 * c + w / 2], w % 2);
      ptx::store_shared(address(2 * (first_group + g) + c), bytes);
    }
  }
}

// A lane takes two keys of each stage.
template <int kHeads>
class Sm90IndexerFp4Loader {
 public:
  using Shared = Sm90IndexerShared<kHeads>;

  AL_DEVICE Sm90IndexerFp4Loader(const Sm90IndexerParams& p, Shared& shared)
      : p_(p), shared_(shared) {}

  // Every other stage from `key` up to `end`, the first of which is the ring's `nth_stage`.
  AL_DEVICE void load(int request, int key, int end, uint32_t nth_stage, bool widens) const {
    Array<PendingIndex, kLaneKeys> entries;
    const auto look_up = [&] {
      AL_UNROLL
      for (int i = 0; i < kLaneKeys; ++i)
        entries[i] = key + row(i) < end ? look_up_page(p_, request, key + row(i)) : PendingIndex{};
    };
    look_up();
    const int stages = ceil_div(max(end - key, 0), kStep);
    AL_NO_UNROLL
    for (int n = 0; n < stages + (widens ? kAhead : 0); ++n) {
      if (widens && n >= kAhead) {
        ptx::wait_for_copies<kAhead - 1>();
        widen_stage((nth_stage + (n - kAhead) * Shared::kProducers) % Shared::kStages);
      }
      if (n < stages) {
        copy_stage(nth_stage + n * Shared::kProducers, key, entries);
        if (!widens) hand_over((nth_stage + n * Shared::kProducers) % Shared::kStages, false);
        key += kStep;
        look_up();
      }
      ptx::commit_copies();
    }
  }

 private:
  static constexpr int kLaneKeys = Shared::kKeys / kWaveSize;
  static constexpr int kStep = Shared::kProducers * Shared::kKeys, kAhead = 3;
  static_assert(kAhead < Shared::kStages / Shared::kProducers);

  static AL_DEVICE int row(int i) { return i * kWaveSize + lane_id(); }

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
      for (int g = 0; g < kMxfp4KeyGroups; ++g)
        ptx::copy_16_async(ptx::shared_address(&shared_.keys[stage]) +
                               SmemTileSw128::offset(row(i), kMxfp4KeyGroups + g),
                           codes + 16 * g, true);
      ptx::copy_4_async(ptx::shared_address(&shared_.scales[stage][row(i)]),
                        p_.scales.at(place.page, place.row, 0));
    }
    const uint32_t boxes = ballot(found >> (lane_id() << p_.log2_box_rows) % Shared::kKeys & 1);
    if (lane_id() == 0) shared_.boxes_found[stage] = boxes;
  }

  AL_DEVICE void widen_stage(uint32_t stage) const {
    AL_UNROLL
    for (int i = 0; i < kLaneKeys; ++i)
      widen_mxfp4_key<kMxfp4KeyGroups>(shared_.keys[stage], row(i), 0,
                                       shared_.scales[stage][row(i)]);
    ptx::fence_async_proxy();
    hand_over(stage, true);
  }

  AL_DEVICE void hand_over(uint32_t stage, bool has_landed) const {
    const uint32_t full = shared_.key_barriers[stage].full.address();
    has_landed ? ptx::mbarrier_arrive(full) : ptx::arrive_after_copies(full);
    ptx::mbarrier_arrive(full, lane_id() == 0);  // in the place of TMA
  }

  const Sm90IndexerParams& p_;
  Shared& shared_;
};

}  // namespace aiter_like
