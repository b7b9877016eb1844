// Merges the partial results of the work tiles that the schedule split, always in the same order.
//
//   partial_out [partials, partial_rows, width], partial_lse  ->  out [tokens, heads, width], lse
//
// A subwarp of 8 lanes takes 64 columns (a chunk) of one row. While there are subwarps to spare,
// several share a chunk's splits; when there are too few, each takes several chunks. The partials
// are in L2, so this is bound by latency: a lane finds its task while attention still runs, and
// then has all of its loads in flight at once.
#pragma once

#include <algorithm>

#include "kernels/attention/common/profile.h"
#include "kernels/attention/common/request.h"
#include "kernels/attention/common/segments.h"
#include "params/scaling.h"

namespace aiter_like {

// T is the dtype of the partial results. kIsPlain leaves out custom ranges, segments and fp8
// output.
template <class T, bool kIsPlain>
struct MergeSplits {
  static constexpr int kLanes = 8, kRun = 8, kColumns = kLanes * kRun;
  static constexpr int kLog2Subwarps = 5, kSubwarps = 1 << kLog2Subwarps,
                       kThreads = kSubwarps * kLanes;
  static constexpr int kWaves = kThreads / kWaveSize, kWaveSubwarps = kWaveSize / kLanes;
  static constexpr int kMinBlocks = AL_HOPPER_KERNELS ? 4 : 2;  // elsewhere, 64 registers spill
  static constexpr int kHalf = 4;  // of the splits that a lane loads at once
  static constexpr bool kStartsEarly = true;
  using Merge = RunningMerge<kRun>;

  struct Params : MergeSplitsParams {
    FastDiv range_rows;
    int log2_chunks;  // of a row, rounded up
  };

  struct Shared {
    Merge merged[kWaves][kLanes];
  };

  struct Division {
    int log2_spread;        // subwarps that share a chunk
    int log2_row_subwarps;  // with those, all subwarps of a row
    int subwarps;
  };

  // Every `spread`-th split of one row, at this lane's columns of some chunks.
  struct Task {
    int splits = 0;  // from this lane's first on
    int column = 0, head = 0;
    int rows = 0;  // of its work tile
    const float* partial_lse = nullptr;
    const bf16* partial_out = nullptr;
    char* out = nullptr;  // these two are null if another lane stores them
    float* lse = nullptr;
  };

  static AL_HOST_DEVICE int ceil_log2(int n) { return n > 1 ? 32 - __builtin_clz(n - 1) : 0; }

  static void launch(const MergeSplitsParams& p, const Stream& stream) {
    const int most_rows = (p.requests.qo_indptr ? p.requests.tokens : 1) * p.requests.heads.divisor;
    const Params params{
        p,
        FastDiv::by(std::min(p.schedule.shape.log2_segment ? p.schedule.shape.work_tile_rows()
                                                           : p.schedule.shape.partial_rows,
                             most_rows)),
        ceil_log2(ceil_div(p.output.width, kColumns))};
    // Two blocks can wait beside a decode kernel. After a larger one, whichever compute units come
    // free first take all that they can hold, so only a full grid is spread evenly.
    const int per_unit = p.schedule.shape.has_cheap_splits ? 2 : kMinBlocks;
    launch_kernel<MergeSplits>({stream.compute_units * per_unit}, params, stream);
  }

  static AL_DEVICE Division divide(const Params& p, const MergeSummary& summary) {
    const int rows = summary.ranges * p.range_rows.divisor, at_hand = gridDim.x * kSubwarps;
    int log2_room = __clz(rows | 1) - __clz(at_hand);  // subwarps for each row
    log2_room -= log2_room > 0 && rows << log2_room > at_hand;
    const int log2_splits = ceil_log2(summary.most_splits);
    const int ample = min(log2_splits - 2, log2_room - p.log2_chunks);
    const int log2_spread = min(max(max(ample, log2_splits - 3), 0), kLog2Subwarps);
    const int log2_row_subwarps = min(max(log2_room, log2_spread), log2_spread + p.log2_chunks);
    return {log2_spread, log2_row_subwarps, rows << log2_row_subwarps};
  }

  static AL_DEVICE Task find_task(const Params& p, const Division& division, int subwarp) {
    if (subwarp >= division.subwarps) return {};
    const AttentionOutput& o = p.output;
    const auto [index, row] = p.range_rows.divmod(subwarp >> division.log2_row_subwarps);
    const MergeRange range = p.schedule.merges[index];
    if (row >= range.rows) return {};
    const int in_row = subwarp & ((1 << division.log2_row_subwarps) - 1);
    const int member = in_row & ((1 << division.log2_spread) - 1);
    const int64_t partial_row =
        (range.first_partial + member) * p.schedule.shape.partial_rows + row;
    const auto [token, head] = o.heads.divmod(range.first_row + row);
    return {range.splits - member,
            (in_row >> division.log2_spread) * kColumns + int(threadIdx.x % kLanes) * kRun,
            head,
            range.rows,
            o.partial_lse + partial_row,
            o.partial_out + partial_row * o.width,
            member == 0 ? o.out.at(token, head) : nullptr,
            o.lse && in_row == 0 ? o.lse.at<float>(token, head) : nullptr};
  }

  struct Splits {
    Floats<kHalf> lse = filled<kHalf>(-kInfinity);
    Array<Packed<T, kRun>, kHalf> values{};

    AL_DEVICE void add_to(Merge& merge) const {
      merge.add_all(lse, [&](int i) {
        return Merge{lse[i], 1, widen(lse[i] == -kInfinity ? Packed<T, kRun>{} : values[i])};
      });
    }
  };

  static AL_DEVICE Merge merge_splits(const Params& p, const Task& task, int column, int spread) {
    const uint32_t step = spread * p.schedule.shape.partial_rows,
                   value_step = step * p.output.width;
    const float* lse = task.partial_lse;
    const T* values = reinterpret_cast<const T*>(task.partial_out) + column;
    int left = column < p.output.width ? task.splits : 0;
    const auto next_splits = [&] {
      Splits splits;
      AL_UNROLL
      for (int i = 0; i < kHalf; ++i, left -= spread, lse += step, values += value_step) {
        if (left > 0) splits.lse[i] = *lse, splits.values[i] = load<kRun>(values);
      }
      return splits;
    };
    Merge merge;
    AL_NO_UNROLL
    while (left > 0) {
      const Splits first = next_splits();
      if (left > 0) {
        const Splits second = next_splits();
        first.add_to(merge), second.add_to(merge);
      } else {
        first.add_to(merge);
      }
    }
    return merge;
  }

  // Strictly in order, as `fold_segment` does.
  static AL_DEVICE void fold_segments(const Params& p, const Task& task, int column) {
    if (!task.out || column >= p.output.width) return;
    Fold fold;
    Floats<kRun> values{};
    const auto segments_from = [&](int first) {
      Splits some;
      AL_UNROLL
      for (int i = 0; i < kHalf; ++i) {
        if (first + i >= task.splits) continue;
        const uint32_t row = (first + i) * task.rows;
        some.lse[i] = task.partial_lse[row];
        some.values[i] = load<kRun>(reinterpret_cast<const T*>(task.partial_out) +
                                    (row * p.output.width + column));
      }
      return some;
    };
    const auto add = [&](const Splits& some) {
      AL_UNROLL
      for (int i = 0; i < kHalf; ++i)
        fold.step(some.lse[i]), values = fold.add(values, some.values[i]);
    };
    AL_NO_UNROLL
    for (int first = 0; first < task.splits; first += 2 * kHalf) {
      const Splits early = segments_from(first), late = segments_from(first + kHalf);
      add(early), add(late);
    }
    const auto [lse, factor] = fold.finish(p.output.fold_sinks, task.head);
    store_result(p.output, task, column, widen(narrow<T>(values * factor)), lse);
  }

  static AL_DEVICE void store_result(const AttentionOutput& o, const Task& task, int column,
                                     const Floats<kRun>& values, float lse) {
    if (!kIsPlain && is_fp8(o.out.dtype)) [[unlikely]] {
      store(reinterpret_cast<fp8*>(task.out) + column, quantize_output(o, values, o.out.dtype));
    } else {
      store(reinterpret_cast<T*>(task.out) + column, narrow<T>(values));
    }
    if (task.lse && column == 0) *task.lse = lse == -kInfinity ? o.empty_lse : lse;
  }

  // The first of each `spread` subwarps gets the result.
  static AL_DEVICE void join_subwarps(Merge& merge, int spread, Shared& shared) {
    AL_NO_UNROLL
    for (int distance = 1; distance < min(spread, kWaveSubwarps); distance *= 2) {
      const Merge other = shuffle(merge, lane_id() ^ distance * kLanes);
      merge.add_all(Floats<1>{other.top}, [&](int) { return other; });
    }
    if (spread <= kWaveSubwarps) return;
    const int waves = spread / kWaveSubwarps;
    if (lane_id() < kLanes) shared.merged[wave_id()][lane_id()] = merge;
    sync_block();
    if (lane_id() < kLanes && (wave_id() & (waves - 1)) == 0) {
      const auto other = [&](int i) {
        return shared.merged[wave_id() + ((i + 1) & (waves - 1))][lane_id()];
      };
      Floats<kWaves - 1> tops;
      AL_UNROLL
      for (int i = 0; i < kWaves - 1; ++i) tops[i] = i + 1 < waves ? other(i).top : -kInfinity;
      merge.add_all(tops, other);
    }
    sync_block();
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const MergeSummary summary = *p.schedule.summary;
    const Division division = divide(p, summary);
    const int spread = 1 << division.log2_spread, subwarp = threadIdx.x / kLanes;
    const int stride = kColumns << (division.log2_row_subwarps - division.log2_spread);
    int first = blockIdx.x * kSubwarps;
    Task task = find_task(p, division, first + subwarp);
    if (p.stale_plan.word) check_plan(p, summary.work_tiles);
    if (blockIdx.x == gridDim.x - 1) check_scales(p.scales);
    if (first >= division.subwarps && blockIdx.x > 0)
      return;  // one block is enough to keep the order
    wait_for_prior_grid();
    if (p.next_tile_counter && blockIdx.x + threadIdx.x == 0) *p.next_tile_counter = 0;
    while (first < division.subwarps) {
      const Span span;
      AL_NO_UNROLL
      for (int skipped = 0; skipped < p.output.width; skipped += stride) {
        const int column = task.column + skipped;
        if (!kIsPlain && p.schedule.shape.log2_segment) [[unlikely]] {
          fold_segments(p, task, column);
          continue;
        }
        Merge merge = merge_splits(p, task, column, spread);
        join_subwarps(merge, spread, shared);
        if (!task.out || column >= p.output.width) continue;
        store_result(p.output, task, column, merge.result(p.output.sinks, task.head), merge.lse());
      }
      span.end(p.profiler, Profiler::kMerge, threadIdx.x == 0);
      first += gridDim.x * kSubwarps;
      task = find_task(p, division, first + subwarp);
    }
  }

  // A plan holds a copy of the lengths, and is wrong for a batch that no longer has them.
  static AL_DEVICE void check_plan(const Params& p, int work_tiles) {
    Requests all = p.requests;
    if (kIsPlain) all.drop_custom_ranges();
    const int from_the_end = (gridDim.x - 1 - blockIdx.x) * kThreads + threadIdx.x;  // least busy
    for (int i = from_the_end; i < work_tiles; i += gridDim.x * kThreads) {
      const WorkItem item = p.schedule.items[p.schedule.shape.cta_groups + i];
      const auto is_from = [&](int request) {
        const Request now = Request::as_scheduled(all, request);
        return now.first_token == item.first_token && now.tokens == item.tokens &&
               now.keys == item.keys && now.digest(all, item.request) == item.digest;
      };
      // Tokens that belong to no request lie before the first, or else after the last.
      if (!is_from(item.request) && (item.request >= 0 || !is_from(all.batch))) {
        p.stale_plan.report();
      }
    }
  }

  static AL_DEVICE void check_scales(const ScaleTensors& scales) {
    AL_NO_UNROLL
    for (int which = 0; which < scales.count; ++which) {
      const auto& [values, columns, count, is_bad] = scales.each[which];
      AL_NO_UNROLL
      for (int i = threadIdx.x; i < count; i += kThreads) {
        const auto [row, column] = columns.divmod(i);
        if (!is_scale(*values.at<float>(row, column))) is_bad.report();
      }
    }
  }
};

}  // namespace aiter_like
