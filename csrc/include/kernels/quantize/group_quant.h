// Quantises rows in groups, into dense outputs or the fields of a packed cache.
//
//   input [tokens, heads, width]  ->  quantized, scales;   tail [tokens, tail_width]  ->  tail_out
//
// A thread takes runs of 16 elements, numbered row by row. A group's runs lie in adjacent lanes, so
// its maximum takes shuffles only. The grid's second axis is keys and values. Bound by memory: each
// byte moves once.
#pragma once

#include <algorithm>

#include "kernels/common/fp4.h"
#include "kernels/common/placement.h"
#include "kernels/common/quantize.h"
#include "kernels/common/reduce.h"
#include "kernels/quantize/runs.h"

namespace aiter_like {

template <class X, bool kIsFp4, int kBlockThreads, int kRuns>
struct GroupQuant {
  using Params = GroupQuantParams;
  using Side = Params::Side;
  using Values = Floats<kQuantizedRun>;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kMostGroupLanes = (kIsFp4 ? 32 : kMaxGroupSize) / kQuantizedRun;

  struct Run {
    int token, head, column;
    Packed<X, kQuantizedRun> raw;
  };

  static void launch(const Params& p, const Stream& stream) {
    const int row_runs = std::max(p.sides[0].row_runs.divisor, p.sides[1].row_runs.divisor);
    const int blocks = ceil_div(p.tokens * p.heads.divisor * row_runs, kThreads * kRuns);
    launch_kernel<GroupQuant>({blocks, p.sides[1].input ? 2 : 1}, p, stream);
  }

  static AL_DEVICE void run(const Params& p) {
    const Side& side = p.sides[blockIdx.y];
    Array<Run, kRuns> runs;
    Array<TokenAddress, kRuns> addresses;
    AL_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      runs[i] = fetch(p, side, (blockIdx.x * kRuns + i) * kThreads + threadIdx.x);
      addresses[i] = TokenAddress(p.placement, runs[i].token);
    }
    const int64_t limit = p.token_limit ? int64_t{*p.token_limit} * p.limit_factor : p.tokens;
    AL_UNROLL
    for (int i = 0; i < kRuns; ++i) write(p, side, runs[i], addresses[i], limit);
    if (const Placement& table = p.placement; table.indptr) {
      check_indptr(table.indptr, table.batch.size, table.entries,
                   blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
    }
  }

  // A thread with nothing to do gets a column past the tail, as shuffles need whole waves. It reads
  // the row's last run again, which changes no maximum.
  static AL_DEVICE Run fetch(const Params& p, const Side& side, int index) {
    const auto [row, nth] = side.row_runs.divmod(index);
    const auto [own_token, head] = p.heads.divmod(row);
    const int end = side.width + p.tail_width, token = min(own_token, p.tokens - 1);
    const int column = own_token < p.tokens ? nth * kQuantizedRun : end;
    const X* const from =
        column >= side.width && column < end
            ? p.tail.at<X>(token) + (column - side.width)
            : side.input.at<X>(token, head) + min(column, side.width - kQuantizedRun);
    return {token, head, column, load<kQuantizedRun>(from)};
  }

  static AL_DEVICE void write(const Params& p, const Side& side, const Run& run,
                              const TokenAddress& address, int64_t limit) {
    const Values values = widen(run.raw);
    const uint32_t amax = subwarp_reduce<kMostGroupLanes>(
        kIsFp4 ? amax_bits(values) : bit_cast<uint32_t>(max_abs(values)), Max{},
        (1 << side.log2_group_size) / kQuantizedRun);
    if (run.column >= side.width + p.tail_width || run.token >= limit) return;
    const Place place = p.placement ? locate(p.placement, address) : Place{run.token, 0};
    if (!place) return;

    const int group = run.column >> side.log2_group_size;
    const bool leads_group = group << side.log2_group_size == run.column;
    char* const scale_out = side.scales.of(place.page, place.row, run.head, group);
    if (run.column >= side.width) {
      write_tail(p, place, run.column - side.width, run.raw, side.quantized.is_aligned);
      if (leads_group && group < p.padded_groups) *scale_out = 0;
      return;
    }
    char* const to = side.quantized.of(place.page, place.row, run.head, run.column / kQuantizedRun);
    if constexpr (kIsFp4) {
      const auto put = [&](const auto& scale) {
        const auto halves = bit_cast<Array<Floats<8>, 2>>(values);
        if (leads_group) *scale_out = scale.byte;
        store_run(to, side.quantized.is_aligned,
                  Array<uint32_t, 2>{scale.quantize(halves[0]), scale.quantize(halves[1])});
      };
      if (side.scales.dtype != DType::kE4M3)
        return put(Mxfp4Scale(max(amax, bit_cast<uint32_t>(p.rule.least_amax))));
      const float tensor_scale = side.tensor_scale.load(run.head) * side.fixed_scale;
      if (side.tensor_scale.admits(tensor_scale))
        put(Nvfp4Scale(amax, tensor_scale, p.rule.rounds_up));
    } else {
      const DynamicScale scale(bit_cast<float>(amax), p.rule);
      if (leads_group) scale.store_as(side.scales.dtype, scale_out);
      const auto bytes = to_quantized(values * scale.reciprocal(), side.quantized.dtype);
      if (!side.quantized.value_stride) return store_run(to, side.quantized.is_aligned, bytes);
      AL_UNROLL
      for (int i = 0; i < kQuantizedRun; ++i)
        to[i * side.quantized.value_stride] = bytes.word[i / 4] >> i % 4 * 8;
    }
  }

  static AL_DEVICE void write_tail(const Params& p, Place place, int column,
                                   const Packed<X, kQuantizedRun>& raw, bool is_aligned) {
    char* const row = p.tail_out.at(place.page, place.row);
    if constexpr (kIsFp4) {
      store_run(row + column, is_aligned, to_fp8(widen(raw), DType::kE4M3));
    } else if constexpr (std::is_same_v<X, bf16>) {
      store_run(row + 2 * column, is_aligned, raw);
    } else {
      store_run(row + 2 * column, is_aligned, narrow<bf16>(widen(raw)));
    }
  }
};

template <int kThreads, int kRuns>
void launch_group_quant(const GroupQuantParams& p, const Stream& stream) {
  with_16bit_type(p.sides[0].input.dtype, [&]<class X>(X) {
    if (p.sides[0].quantized.dtype == DType::kE2M1x2)
      return GroupQuant<X, true, kThreads, kRuns>::launch(p, stream);
    GroupQuant<X, false, kThreads, kRuns>::launch(p, stream);
  });
}

}  // namespace aiter_like
