// Batch invariance. Keys are cut into segments at fixed positions. Each gives a normalised 16-bit
// result and its lse, and those are folded from left to right in fp32. So a row has the same bits
// whether one CTA folds its segments as it goes, or several store theirs for the merge kernel.
#pragma once

#include "kernels/attention/common/tile.h"

namespace aiter_like {

// A segment has 2^log2_shortest keys, or 1/32 of the power of two below it if that is more.
struct Segments {
  int log2_shortest;

  AL_DEVICE int log2_keys(int key) const { return max(26 - __clz(key), log2_shortest); }
  AL_DEVICE int begin(int key) const { return key >> log2_keys(key) << log2_keys(key); }
  AL_DEVICE int end(int key) const { return begin(key) + (1 << log2_keys(key)); }

  AL_DEVICE int index(int key) const {
    return (log2_keys(key) - log2_shortest) * 32 + (key >> log2_keys(key));
  }
};

// The rows that exist of an item's work tile.
AL_DEVICE int work_tile_rows(const Requests& all, const ScheduleShape& shape,
                             const WorkItem& item) {
  return min(item.tokens * all.heads.divisor - item.first_row, shape.work_tile_rows());
}

// The segment of an item that starts at `key`: its `key_begin`, and then each `key_end` for as long
// as the segment `is_continued`. Without segments, that is the whole item.
template <class Item>
AL_DEVICE Item segment_at(const AttentionCore& p, Item item, int key) {
  const Segments all{p.schedule.shape.log2_segment};
  if (!all.log2_shortest) return item;
  if (item.partial >= 0) {
    item.partial += (all.index(key) - all.index(item.key_begin)) *
                    work_tile_rows(p.requests, p.schedule.shape, item);
  }
  item.is_resumed = key > item.key_begin, item.is_continued = all.end(key) < item.key_end;
  item.key_begin = key, item.key_end = min(all.end(key), item.key_end);
  return item;
}

// One row's segments so far. Every rounding is spelt out, since two kernels must agree on them.
struct Fold {
  float top = -kInfinity, sum = 0;
  float old_weight = 0, weight = 0;  // of the last step

  AL_DEVICE void step(float lse) {
    const float new_top = fmaxf(top, lse), origin = new_top == -kInfinity ? 0 : new_top;
    old_weight = top == new_top ? 1 : fast_exp2((top - origin) * kLog2E);
    weight = fast_exp2((lse - origin) * kLog2E);
    top = new_top, sum = fmaf(sum, old_weight, weight);
  }

  template <class X, int kCount>
  AL_DEVICE Floats<kCount> add(Floats<kCount> values, const Packed<X, kCount>& part) const {
    const Floats<kCount> wide = widen(weight == 0 ? Packed<X, kCount>{} : part);
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = fmaf(wide[i], weight, values[i] * old_weight);
    return values;
  }

  AL_DEVICE SoftmaxResult finish(const Sinks& sinks, int head) const {
    if (sum == 0) return {-kInfinity, 0};
    const float lse = fmaf(fast_log2(sum), kLn2, top);
    return {lse, fast_reciprocal(sum) * share_beside_sink(sinks, head, lse)};
  }
};

// A thread's part of its CTA's scratch. Each call of `fold_segment` moves on to a new part.
struct FoldState {
  float* next;
  int threads;

  AL_DEVICE FoldState(const AttentionCore& p, int thread, int threads)
      : next(p.output.fold_state + blockIdx.x * int64_t{p.schedule.shape.fold_floats} + thread * 4),
        threads(threads) {}

  AL_DEVICE Floats<4> read(int i) const { return widen(load<4>(next + i * threads)); }
  AL_DEVICE void write(int i, const Floats<4>& x) const {
    store(next + i * threads, narrow<float>(x));
  }
};

// Whether a segment's results must pass through `fold_segment`, and then be stored only if it is
// not continued. Other results are stored as ever.
AL_DEVICE bool must_fold(const AttentionCore& p, const WorkItem& segment) {
  return p.schedule.shape.log2_segment && segment.partial < 0;
}

// Folding a row's only segment changes nothing but -0, unless there is a sink.
AL_DEVICE bool is_its_own_fold(const AttentionCore& p, const WorkItem& segment) {
  return !segment.is_resumed && !segment.is_continued && !p.output.fold_sinks;
}

template <class X>
AL_DEVICE Packed<X, 8> without_negative_zeros(Packed<X, 8> run, bool applies) {
  constexpr uint32_t kMagnitudes = 0x7FFF7FFF;
  for (uint32_t& pair : run.word)
    pair &= ((pair & kMagnitudes) + kMagnitudes) | (applies ? kMagnitudes : ~0u);
  return run;
}

// Folds at least 16 values of a row, in any layout, and returns what takes the place of `result`.
// After the last segment `values` are the final ones, already rounded.
template <class X, int kCount>
AL_DEVICE SoftmaxResult fold_segment(const auto& p, const CtaTile& segment, int row,
                                     FoldState& state, Floats<kCount>& values,
                                     SoftmaxResult result) {
  const bool is_resumed = segment.is_resumed && row < segment.rows;
  const bool is_continued = segment.is_continued && row < segment.rows;
  state.next += opaque_zero(segment.key_begin);
  Fold fold = is_resumed ? bit_cast<Fold>(state.read(kCount)) : Fold{};
  fold.step(result.lse);
  if (is_continued) state.write(kCount, bit_cast<Floats<4>>(fold));
  const SoftmaxResult all = fold.finish(p.output.fold_sinks, segment.query(p, row).head);
  auto runs = bit_cast<Array<Floats<4>, kCount / 4>>(values);
  AL_UNROLL
  for (int i = 0; i < kCount / 4; ++i)  // all loads first, since they cannot pass a store
    runs[i] =
        fold.add(is_resumed ? state.read(4 * i) : Floats<4>{}, narrow<X>(runs[i] * result.factor));
  AL_UNROLL
  for (int i = 0; i < kCount / 4; ++i) {
    if (is_continued) state.write(4 * i, runs[i]);
    runs[i] = widen(narrow<X>(runs[i] * all.factor));
  }
  values = bit_cast<Floats<kCount>>(runs);
  state.next += (kCount + 4) * state.threads;
  return {all.lse, 1};
}

}  // namespace aiter_like
