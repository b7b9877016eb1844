// The producer warps of Hopper's indexer, which fill stages with keys and scales. One has the
// ring's even stages, and the other its odd ones.
#pragma once

#include "indexer/sm90/mxfp4.h"

namespace aiter_like {

template <int kHeads, bool kIsFp4>
class Sm90IndexerProducer {
 public:
  using Shared = Sm90IndexerShared<kHeads>;

  AL_DEVICE Sm90IndexerProducer(const Sm90IndexerParams& p, Shared& shared, int index)
      : p_(p), shared_(shared), index_(index) {}

  AL_DEVICE void run() {
    uint32_t stages = 0;  // so far, in two laps of the ring
    for (PipelineState<Shared::kItems> at;; at.advance()) {
      auto& work = shared_.work[at.stage];
      work.published.wait(at.parity);
      const WorkItem item = move_words(work.item, [](int word) { return uniform(word); });
      ptx::mbarrier_arrive(work.empty.address());
      if (item.stages == 0) return;
      load(item, stages);
      stages = (stages + item.stages) % (2 * Shared::kStages);
    }
  }

 private:
  using WorkItem = typename Shared::WorkItem;
  static constexpr int kKeys = Shared::kKeys, kStep = Shared::kProducers * kKeys;
  static_assert(Shared::kProducers == 2 && Shared::kStages % 2 == 0);

  // A lane looks up the page of one box, a round of boxes ahead.
  AL_DEVICE void load(const WorkItem& item, uint32_t nth_stage) const {
    const int end = min(item.first_key + item.stages * kKeys, item.keys_end);
    const int shift = p_.log2_box_rows, boxes = kKeys >> shift, in_box = (1 << shift) - 1;
    const int row = lane_id() << shift, my_box = row / kKeys * kStep + row % kKeys;
    const auto look_up = [&](int key) {
      return key < end ? look_up_page(p_, item.request, key) : PendingIndex{};
    };
    const bool is_streamed = item.is_only_tile && boxes == 1;
    const int lead = (nth_stage ^ index_) & 1;
    int key = item.first_key + lead * kKeys;
    nth_stage += lead;
    if (kIsFp4)
      return Sm90IndexerFp4Loader<kHeads>(p_, shared_)
          .load(item.request, key, end, nth_stage, !Shared::consumers_widen(item.tokens));
    PendingIndex entry = look_up(key + my_box);
    const int64_t scale_offsets[] = {(lane_id() & in_box) * p_.scales.byte_stride[1],
                                     ((kWaveSize + lane_id()) & in_box) * p_.scales.byte_stride[1]};
    while (key < end) {
      const Place place = place_of(p_, key + my_box, entry);
      entry = look_up(key + my_box + (kWaveSize << shift) * Shared::kProducers);
      const char* const scales = place ? p_.scales.at(place.page, place.row, 0) : nullptr;
      const uint32_t found = ballot(bool(place));
      AL_NO_UNROLL
      for (int box = 0; box < kWaveSize && key < end; box += boxes, key += kStep) {
        const uint32_t stage = nth_stage % Shared::kStages;
        const uint32_t full = shared_.key_barriers[stage].full.address();
        shared_.key_barriers[stage].empty.wait(~(nth_stage / Shared::kStages) & 1);
        nth_stage += Shared::kProducers;
        uint32_t to = ptx::shared_address(&shared_.keys[stage]);
        const Place first = shuffle(place, box);  // page -1 arrives as zeros
        if (ptx::elect_one()) {
          shared_.boxes_found[stage] = found >> box;
          ptx::mbarrier_arrive_expecting(full, SmemTileSw128::kBytes);
          is_streamed ? ptx::tma_load_once(to, p_.k_map, full, 0, first.row, first.page)
                      : ptx::tma_load(to, p_.k_map, full, 0, first.row, first.page);
        }
        AL_NO_UNROLL
        for (int i = 1; i < boxes; ++i) {
          const Place at = shuffle(place, box + i);
          to += SmemTileSw128::kRowBytes << shift;
          if (ptx::elect_one()) ptx::tma_load(to, p_.k_map, full, 0, at.row, at.page);
        }
        AL_UNROLL
        for (int half = 0; half < 2; ++half) {
          const int row = half * kWaveSize + lane_id();
          const char* const from = shuffle(scales, box + (row >> shift));
          if (from && key + row < end) {
            ptx::copy_4_async(ptx::shared_address(&shared_.scales[stage][row]),
                              from + scale_offsets[half]);
          }
        }
        ptx::arrive_after_copies(full);
      }
    }
  }

  const Sm90IndexerParams& p_;
  Shared& shared_;
  const int index_;
};

}  // namespace aiter_like
