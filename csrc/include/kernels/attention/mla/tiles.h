// How an MLA kernel walks through its tiles, with or without batch invariance.
//
// With it, a kernel takes each segment of an item (segments.h) as an item of its own, and stores an
// ordinary partial result. If the merge kernel will not see that, it is staged in rows that belong
// to the CTA, which folds a few at a time from there, when its accumulators are free.
#pragma once

#include <unhoisted.h>

#include "kernels/attention/common/segments.h"
#include "kernels/attention/common/tile_scheduler.h"
#include "params/mla.h"

namespace aiter_like {

template <class Policy>
class MlaTiles {
 public:
  static constexpr bool kHasSegments = (Policy::kFeatures & (kInvariant | kSlotList)) == kInvariant;

  static AL_DEVICE bool has_segments(const AttentionCore& p) {
    return kHasSegments && p.schedule.shape.log2_segment;
  }

  // The high bits of `item`, and of the result's `next`, name any segment but an item's first.
  static AL_DEVICE CtaTile read(const auto& p, int item) {
    const ScheduleShape& shape = p.schedule.shape;
    WorkItem part = p.schedule.items[has_segments(p) ? item & (kMostInvariantItems - 1) : item];
    if (has_segments(p)) [[unlikely]] {
      const Segments all{shape.log2_segment};
      const int index = uint32_t(item) / kMostInvariantItems, octave = max(index / 32 - 1, 0);
      const int before = max(index - all.index(part.key_begin), 0);
      const int begin = (index - 32 * octave) << (octave + all.log2_shortest);
      part = segment_at(p, part, max(begin, part.key_begin));
      if (part.is_continued)
        part.next = item + (all.index(part.key_end) - index) * kMostInvariantItems;
      if (part.partial < 0) {
        part.partial = first_staged(p) + before % kStagedSegments * shape.work_tile_rows();
        part.is_resumed = before >= kStagedSegments;
      }
    }
    return CtaTile::of(p, part, shape.group_ctas);
  }

  static AL_DEVICE void for_each(const auto& p, auto work) {
    for (int item = first_item(p.schedule); item >= 0; item = uniform(read(p, item).next)) {
      const CtaTile tile = read(p, item);
      if (uniform(tile.rows) > 0) work(tile, item);
    }
  }

  // For the block's first kThreads threads, once `sync()` has shown them an item's results.
  template <int kThreads>
  static AL_DEVICE void fold(const auto& p, int item, auto sync) {
    if (!has_segments(p)) [[likely]]
      return;
    CtaTile first = read(p, item);
    const int count =
        uniform(first.partial - first_staged(p)) / p.schedule.shape.work_tile_rows() + 1;
    if (uniform(first.partial < first_staged(p) || (first.is_continued && count < kStagedSegments)))
      return;
    first.partial = first_staged(p);
    sync();
    fold_staged<kThreads>(p, first, count);
    sync();
  }

 private:
  static constexpr int kRun = 8, kRowRuns = kMLAMaxValue / kRun;
  static constexpr int kRuns = tile_rows(Policy::kFeatures) * kRowRuns;

  // A CTA's scratch.
  struct State {
    Packed<float, 4> values[2][kRuns];
    Packed<float, 2> folds[kRuns];  // `top` and `sum`
  };

  static AL_DEVICE int first_staged(const AttentionCore& p) {
    const ScheduleShape& shape = p.schedule.shape;
    return shape.most_segment_rows() +
           first_item(p.schedule) * kStagedSegments * shape.work_tile_rows();
  }

  // A thread has the same columns of every few rows, and loads several before it uses any.
  template <int kThreads>
  static AL_DEVICE void fold_staged(const auto& p, const CtaTile& segment, int count) {
    constexpr int kStep = kThreads / kRowRuns, kAtOnce = 2;
    const AttentionOutput& o = p.output;
    State& state = reinterpret_cast<State*>(o.fold_state)[blockIdx.x];
    const bool is_bf16 = o.partial_dtype == DType::kBF16;
    const int first_row = uniform(unhoisted<uint32_t>(threadIdx.x) / kRowRuns);
    const int run = unhoisted<uint32_t>(threadIdx.x) % kRowRuns, column = run * kRun;
    const int rows = column < o.width ? segment.rows : 0;
    AL_NO_UNROLL
    for (int first = first_row; first < rows; first += kAtOnce * kStep) {
      Array<Floats<kStagedSegments>, kAtOnce> lse;
      Array<Array<Packed<bf16, kRun>, kStagedSegments>, kAtOnce> parts;
      Array<Floats<2>, kAtOnce> folds = filled<kAtOnce>(Floats<2>{-kInfinity, 0});
      Array<Array<Packed<float, 4>, 2>, kAtOnce> sums{};
      AL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int row = first + i * kStep < rows ? first + i * kStep : first;
        const int at = row * kRowRuns + run;
        const RowOutput staged = segment.output(p, row);
        AL_UNROLL
        for (int j = 0; j < kStagedSegments; ++j) {
          const int later = min(j, count - 1) * p.schedule.shape.work_tile_rows();
          lse[i][j] = staged.lse[later];
          parts[i][j] =
              load<kRun>(static_cast<const bf16*>(staged.values) + later * o.width + column);
        }
        if (segment.is_resumed)
          folds[i] = widen(state.folds[at]), sums[i] = {state.values[0][at], state.values[1][at]};
      }
      AL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int row = first + i * kStep, at = row * kRowRuns + run;
        if (row >= rows) break;
        Fold fold{folds[i][0], folds[i][1]};
        Floats<kRun> values = bit_cast<Floats<kRun>>(sums[i]);
        AL_UNROLL
        for (int j = 0; j < kStagedSegments; ++j) {
          if (j >= count) break;
          fold.step(lse[i][j]);
          values = is_bf16 ? fold.add(values, parts[i][j])
                           : fold.add(values, bit_cast<Packed<fp16, kRun>>(parts[i][j]));
        }
        if (segment.is_continued) {
          const auto halves = bit_cast<Array<Packed<float, 4>, 2>>(values);
          state.values[0][at] = halves[0], state.values[1][at] = halves[1];
          state.folds[at] = narrow<float>(Floats<2>{fold.top, fold.sum});
          continue;
        }
        const auto [token, head] = segment.query(p, row);
        const SoftmaxResult all = fold.finish(o.fold_sinks, head);
        const Floats<kRun> result = values * all.factor;
        store(o.out.at<bf16>(segment.first_token + token, head) + column,
              is_bf16 ? narrow<bf16>(result) : bit_cast<Packed<bf16, kRun>>(narrow<fp16>(result)));
        if (o.lse && run == 0) {
          *o.lse.at<float>(segment.first_token + token, head) =
              all.lse == -kInfinity ? o.empty_lse : all.lse;
        }
      }
    }
  }
};

}  // namespace aiter_like
