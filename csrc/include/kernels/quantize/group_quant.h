// Quantises rows in groups, into dense outputs or the fields of a packed cache.
//
//   input [tokens, width]  ->  quantized, scales;   tail [tokens, tail_width]  ->  tail_out
//
// A thread takes runs of 16 elements, numbered token by token. A group's runs lie in adjacent
// lanes, so its maximum takes shuffles only. Bound by memory: each byte moves once.
#pragma once

#include "kernels/common/placement.h"
#include "kernels/common/quantize.h"
#include "kernels/common/reduce.h"
#include "kernels/quantize/runs.h"

namespace aiter_like {

template <class X, int kBlockThreads, int kRuns>
struct GroupQuant {
  using Params = GroupQuantParams;
  static constexpr int kThreads = kBlockThreads;

  struct Run {
    int token, column;
    int64_t slot;
    Packed<X, kQuantizedRun> raw;
  };

  static void launch(const Params& p, const Stream& stream) {
    const int runs = p.tokens * p.token_runs.divisor;
    launch_kernel<GroupQuant>({ceil_div(runs, kThreads * kRuns)}, p, stream);
  }

  static AL_DEVICE void run(const Params& p) {
    Array<Run, kRuns> runs;
    AL_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      runs[i] = fetch(p, (blockIdx.x * kRuns + i) * kThreads + threadIdx.x);
    }
    const int64_t limit = p.token_limit ? int64_t{*p.token_limit} * p.limit_factor : p.tokens;
    AL_UNROLL
    for (int i = 0; i < kRuns; ++i) write(p, runs[i], limit);
  }

  // A thread with nothing to do gets a column past the tail, as shuffles need whole waves.
  static AL_DEVICE Run fetch(const Params& p, int index) {
    const auto [token, nth] = p.token_runs.divmod(index);
    const int end = p.width + p.tail_width, column = token < p.tokens ? nth * kQuantizedRun : end;
    const int safe_token = min(token, p.tokens - 1);
    const X* const from = column >= p.width && column < end
                              ? p.tail.at<X>(safe_token) + (column - p.width)
                              : p.input.at<X>(safe_token) + min(column, p.width - kQuantizedRun);
    const auto raw = load<kQuantizedRun>(from);
    return {token, column, p.paged.slots ? p.paged.slots[safe_token] : 0, raw};
  }

  static AL_DEVICE void write(const Params& p, const Run& run, int64_t limit) {
    const Floats<kQuantizedRun> values = widen(run.raw);
    const int group_lanes = (1 << p.log2_group_size) / kQuantizedRun;
    const float amax = subwarp_reduce<128 / kQuantizedRun>(max_abs(values), Max{}, group_lanes);
    if (run.column >= p.width + p.tail_width || run.token >= limit) return;
    const Place place = p.paged.slots ? place_of(p.paged, run.slot) : Place{run.token, 0};
    if (!place) return;

    const int group = run.column >> p.log2_group_size;
    const bool leads_group = group << p.log2_group_size == run.column;
    char* const scale_out = p.scales.at(place.page, place.row, group);
    if (run.column >= p.width) {
      bf16* const to = p.tail_out.at<bf16>(place.page, place.row) + (run.column - p.width);
      if constexpr (std::is_same_v<X, bf16>) {
        store_run(to, p.is_aligned, run.raw);
      } else {
        store_run(to, p.is_aligned, narrow<bf16>(values));
      }
      if (leads_group && group < p.padded_groups) *scale_out = 0;
      return;
    }
    const DynamicScale scale(amax, p.rule);
    if (leads_group) scale.store_as(p.scales.dtype, scale_out);
    store_run(p.quantized.run_at(place.page, place.row, run.column), p.is_aligned,
              to_quantized(values * scale.reciprocal(), p.quantized.dtype));
  }
};

}  // namespace aiter_like
