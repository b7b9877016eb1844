// Quantises rows in groups, into dense outputs or the fields of a packed cache.
//
//   input [tokens, heads, width]  ->  quantized, scales;   tail [tokens, tail_width]  ->  tail_out
//
// A thread takes runs of 16 elements, numbered row by row. A group's runs lie in adjacent lanes, so
// its maximum takes shuffles only. A thread takes two runs: of one input, or with kIsPair the
// same run of a key and of its value. Bound by memory: each byte moves once.
#pragma once

#include "kernels/common/chunk.h"
#include "kernels/common/fp4.h"
#include "kernels/common/placement.h"
#include "kernels/common/quantize.h"
#include "kernels/common/reduce.h"
#include "params/quantize.h"

namespace aiter_like {

template <class X, bool kIsFp4, bool kIsPair, int kBlockThreads>
struct GroupQuant {
  using Params = GroupQuantParams;
  using Side = Params::Side;
  using Values = Floats<kQuantizedRun>;
  static constexpr int kThreads = kBlockThreads, kRuns = 2;
  static constexpr int kMostGroupLanes = (kIsFp4    ? (kIsPair ? 16 : 32)
                                          : kIsPair ? kMaxGroupSize
                                                    : 128) /
                                         kQuantizedRun;

  struct Run {
    int token, head, column;
    int64_t slot;
    Packed<X, kQuantizedRun> raw;
  };

  static void launch(const Params& p, const Stream& stream) {
    const int runs = p.tokens * p.heads.divisor * p.row_runs.divisor;
    launch_kernel<GroupQuant>({ceil_div(runs, kIsPair ? kThreads : kThreads * kRuns)}, p, stream);
  }

  static AL_DEVICE void run(const Params& p) {
    Array<Run, kRuns> runs;
    AL_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const int block = kIsPair ? blockIdx.x : blockIdx.x * kRuns + i;
      runs[i] = fetch(p, p.sides[kIsPair ? i : 0], block * kThreads + threadIdx.x);
    }
    const int64_t limit = p.token_limit ? int64_t{*p.token_limit} * p.limit_factor : p.tokens;
    Place place;
    AL_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const Run& run = runs[i];
      if (kIsPair && i == 0) place = locate(p.placement, TokenAddress(p.placement, run.token));
      if (!kIsPair && run.token >= limit)
        place = {};
      else if (!kIsPair)
        place =
            p.placement.paged.slots ? place_of(p.placement.paged, run.slot) : Place{run.token, 0};
      write(p, p.sides[kIsPair ? i : 0], run, place);
    }
    if (const Placement& table = p.placement; kIsPair && table.indptr) {
      check_indptr(table.indptr, table.batch.size, table.entries,
                   blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
    }
  }

  static AL_DEVICE int end_of(const Params& p, const Side& side) {
    return side.width + (kIsPair ? 0 : p.tail_width);
  }

  // A thread with nothing to do gets a column past the tail, as shuffles need whole waves. It reads
  // the row's last run again, which changes no maximum.
  static AL_DEVICE Run fetch(const Params& p, const Side& side, int index) {
    const auto [row, nth] = p.row_runs.divmod(index);
    const auto [own_token, head] = kIsPair ? p.heads.divmod(row) : FastDiv::Result{row, 0};
    const int end = end_of(p, side), token = min(own_token, p.tokens - 1);
    const int column = own_token < p.tokens ? nth * kQuantizedRun : end;
    const X* const from =
        column >= side.width && column < end
            ? p.tail.at<X>(token) + (column - side.width)
            : side.input.at<X>(token, head) + min(column, side.width - kQuantizedRun);
    const auto raw = load<kQuantizedRun>(from);
    return {token, head, column,
            !kIsPair && p.placement.paged.slots ? p.placement.paged.slots[token] : 0, raw};
  }

  static AL_DEVICE void write(const Params& p, const Side& side, const Run& run, Place place) {
    Values values = widen(run.raw);
    const uint32_t amax = subwarp_reduce<kMostGroupLanes>(
        kIsFp4 ? amax_bits(values) : bit_cast<uint32_t>(max_abs(values)), Max{},
        (1 << side.log2_group_size) / kQuantizedRun);
    if (run.column >= end_of(p, side) || !place) return;

    const int group = run.column >> side.log2_group_size;
    const bool leads_group = group << side.log2_group_size == run.column;
    char* const scale_out = side.scales.of(place.page, place.row, run.head, group);
    if (!kIsPair && run.column >= side.width) {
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
      if (!kIsPair && side.scales.dtype != DType::kE4M3)
        return put(Mxfp4Scale(max(amax, bit_cast<uint32_t>(p.rule.least_amax))));
      const float tensor_scale = kIsPair ? side.tensor_scale.load(run.head) * side.fixed_scale : 1;
      if (!side.tensor_scale.admits(tensor_scale)) return;
      const Nvfp4Scale scale(amax, tensor_scale, p.rule.rounds_up);
      scale.clip(values);
      put(scale);
    } else {
      const DynamicScale scale(bit_cast<float>(amax), p.rule);
      if (leads_group) scale.store_as(side.scales.dtype, scale_out);
      const auto bytes = to_quantized(values * scale.reciprocal(), side.quantized.dtype);
      if (!kIsPair || !side.quantized.value_stride) {
        store_run(to, side.quantized.is_aligned, bytes);
      } else {
        AL_UNROLL
        for (int i = 0; i < kQuantizedRun; ++i)
          to[i * side.quantized.value_stride] = bytes.word[i / 4] >> i % 4 * 8;
      }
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

template <int kThreads>
void launch_group_quant(const GroupQuantParams& p, const Stream& stream) {
  const bool is_fp4 = p.sides[0].quantized.dtype == DType::kE2M1x2;
  with_16bit_type(p.sides[0].input.dtype, [&]<class X>(X) {
    if (p.sides[1].input && is_fp4) return GroupQuant<X, true, true, kThreads>::launch(p, stream);
    if (p.sides[1].input) return GroupQuant<X, false, true, kThreads>::launch(p, stream);
    if (is_fp4) return GroupQuant<X, true, false, kThreads>::launch(p, stream);
    GroupQuant<X, false, false, kThreads>::launch(p, stream);
  });
}

}  // namespace aiter_like
