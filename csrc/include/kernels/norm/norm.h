// Every norm: an optional residual add, the row's statistics, the weight, an optional quantisation.
//
//   input (+ residual) [tokens, heads, width]  ->  out (, residual_out, scales)
//
// Adjacent threads take a row, a chunk each in turn. They are a subwarp or a whole block, and their
// number follows from the width alone, so a row's bits never depend on the batch. Bound by memory:
// a row is held in registers, and each byte moves once. A row that is too wide for that, or
// misaligned, is read again for each pass, and summed in the same order.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/common/chunk.h"
#include "kernels/common/quantize.h"
#include "kernels/common/row.h"
#include "params/norm.h"

namespace aiter_like {

struct NormLaunch : NormParams {
  FastDiv lanes;  // per row
  int block_rows;
  float per_element;  // 1 / width
};

// What an instance does. The last three do anything, kOdd even at any alignment. The last two read
// the row again for each pass. The others hold it, and those before kLayer request the weight
// together with it.
enum class NormForm {
  kRms,
  kAddRms,
  kScaledRms,
  kAddScaledRms,
  kLayer,
  kWideRms,
  kAny,
  kWide,
  kOdd
};

template <class X, NormForm kForm, int kMaxLanes, int kChunks, int kResidentBlocks = 1>
struct Norm {
  using Params = NormLaunch;
  static constexpr int kThreads = kMaxLanes, kMinBlocks = kResidentBlocks;
  static constexpr int kThreadsForShortRows = 128;
  using enum NormForm;
  static constexpr bool kIsHeld = kForm < kWide, kHoldsWeight = kForm < kLayer;
  static constexpr bool kAligned = kForm != kOdd, kIsFixed = kForm < kAny;
  static constexpr int kHeldChunks = kForm == kWideRms ? 2 * kChunks
                                     : kForm == kWide  ? kChunks / sizeof(X)
                                     : kAligned        ? kChunks
                                                       : 1;

  using Chunk = Floats<kChunk>;
  using Partials = float[kThreads / kWaveSize];

  struct Shared {
    Partials sum, squares, amax;
  };

  static void launch(const NormParams& p, const Stream& stream) {
    const int wanted = std::max(ceil_div(p.width, kChunks * kChunk), p.group_size / kChunk);
    const int lanes = wanted <= kWaveSize ? std::bit_ceil(unsigned(wanted))
                                          : std::min(round_up(wanted, kWaveSize), kThreads);
    const int block_rows = lanes <= kWaveSize ? kThreadsForShortRows / lanes : 1;
    launch_kernel<Norm>({.x = ceil_div(p.rows, block_rows), .threads = lanes * block_rows},
                        Params{p, FastDiv::by(lanes), block_rows, 1.f / p.width}, stream);
  }

  // One lane's share of a row of input + residual. Past the width it is zero.
  struct Row {
    const Params& p;
    int token, head, lane, width;
    Array<Packed<X, kChunk>, kHeldChunks> input, residual, weight;

    AL_DEVICE bool adds() const {
      return kIsFixed ? kForm == kAddRms || kForm == kAddScaledRms : bool(p.residual);
    }
    AL_DEVICE int column(int chunk) const { return (chunk * p.lanes.divisor + lane) * kChunk; }

    AL_DEVICE Packed<X, kChunk> read(const void* row, int column) const {
      return load_first<kAligned, kChunk>(static_cast<const X*>(row) + column, width - column);
    }

    AL_DEVICE void fetch(int first_chunk) {
      AL_UNROLL
      for (int c = 0; c < kHeldChunks; ++c) {
        input[c] = read(p.input.at(token, head), column(first_chunk + c));
        if (adds()) residual[c] = read(p.residual.at(token, head), column(first_chunk + c));
      }
    }

    AL_DEVICE Chunk values(int held) const {
      return adds() ? widen(input[held]) + widen(residual[held]) : widen(input[held]);
    }

    AL_DEVICE void hold() {
      fetch(0);
      AL_UNROLL
      for (int c = 0; c < kChunks && kHoldsWeight; ++c) {
        weight[c] =
            load<kChunk>(static_cast<const X*>(p.weight) + min(column(c), p.width - kChunk));
      }
    }

    // Changes nothing, but the compiler cannot tell. So it widens the row again for the next pass,
    // rather than keep it in fp32, which takes twice the registers.
    AL_DEVICE void keep_narrow(float never_negative) {
      AL_UNROLL
      for (int i = 0; i < kHeldChunks * 4; ++i) input[i / 4].word[i % 4] ^= -(never_negative < 0);
    }

    // Calls f(values, chunk), equally often in every lane.
    template <class F>
    AL_DEVICE void for_each(F f) {
      if constexpr (kIsHeld) {
        AL_UNROLL
        for (int c = 0; c < kHeldChunks; ++c) f(values(c), c);
      } else {
        AL_NO_UNROLL
        for (int first = 0; first * p.lanes.divisor * kChunk < p.width; first += kHeldChunks) {
          fetch(first);
          AL_UNROLL
          for (int c = 0; c < kHeldChunks; ++c) f(values(c), first + c);
        }
      }
    }

    // Combines f(values, chunk) over the whole row. Zero must be neutral to `op`.
    template <class Op, class F>
    AL_DEVICE float reduce(Op op, Partials& partials, F f) {
      float result = 0;
      for_each([&](const Chunk& values, int chunk) { result = op(result, f(values, chunk)); });
      result = subwarp_reduce<kWaveSize>(result, op, p.lanes.divisor);
      if (p.lanes.divisor <= kWaveSize) return result;
      if (lane_id() == 0) partials[wave_id()] = result;
      sync_block();
      const int wave = lane_id() % (kThreads / kWaveSize);
      result = wave * kWaveSize < p.lanes.divisor ? partials[wave] : 0;
      return subwarp_reduce<kThreads / kWaveSize>(result, op);
    }

    AL_DEVICE Chunk parameter(const void* vector, int chunk) const {
      const int at = column(chunk);
      if constexpr (kForm == kWideRms) return widen(read(vector, at));
      const int count = kIsFixed || vector ? width - at : 0;
      if (sizeof(X) == 4 && p.weight_dtype == DType::kF16)
        return load_floats<kAligned, kChunk, fp16>(DType::kF16, vector, at, count);
      using Narrow = std::conditional_t<sizeof(X) == 4, bf16, X>;
      return load_floats<kAligned, kChunk, Narrow>(p.weight_dtype, vector, at, count);
    }

    template <class T>
    AL_DEVICE void write(const Strided<2>& to, int chunk, const Packed<T, kChunk>& run) const {
      store_first<kAligned>(to.at<T>(token, head) + column(chunk), width - column(chunk), run);
    }
  };

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    // Threads past the last row get width 0, as shuffles need whole waves.
    const auto [row_in_block, lane] = p.lanes.divmod(threadIdx.x);
    const int index = blockIdx.x * p.block_rows + row_in_block;
    const auto [token, head] = p.heads.divmod(index < p.rows ? index : 0);
    Row row{p, token, head, lane, index < p.rows ? p.width : 0};
    if (kIsHeld) row.hold();
    const float divisor = p.scale.load();

    const bool is_centred = kIsFixed ? kForm == kLayer : bool(p.bias);
    float mean = 0;
    if (is_centred) {
      mean = row.reduce(Sum{}, shared.sum, [](const Chunk& x, int) { return sum(x); }) / p.width;
    }
    const auto centred = [&](Chunk x, int chunk) {
      AL_UNROLL
      for (int i = 0; i < kChunk && is_centred; ++i) {
        if (row.column(chunk) + (kAligned ? 0 : i) < row.width) x[i] -= mean;
      }
      return x;
    };
    const float squares = row.reduce(Sum{}, shared.squares, [&](const Chunk& x, int chunk) {
      return sum_of_squares(centred(x, chunk));
    });
    const float factor = fast_rsqrt(fmaf(squares, p.per_element, p.eps));
    if (kForm == kWideRms) row.keep_narrow(factor);
    const auto normed = [&](const Chunk& x, int chunk) {
      const Chunk weight = kHoldsWeight ? widen(row.weight[chunk]) : row.parameter(p.weight, chunk);
      const Chunk y = centred(x, chunk) * factor * (weight + filled<kChunk>(p.weight_offset));
      return is_centred ? y + row.parameter(p.bias, chunk) : y;
    };

    const bool has_scales =
        kIsFixed ? kForm == kScaledRms || kForm == kAddScaledRms : bool(p.scales);
    float amax = 0;
    if (has_scales && !p.group_size) {
      amax = row.reduce(Max{}, shared.amax,
                        [&](const Chunk& x, int chunk) { return max_abs(normed(x, chunk)); });
    }
    const bool may_cast = !has_scales && kForm != kLayer && kForm != kWideRms;
    if (may_cast && !p.scale.admits(divisor)) return;
    const float static_factor = p.scale.factor(divisor);
    row.for_each([&](const Chunk& x, int chunk) {
      if (row.adds()) row.write(p.residual_out, chunk, narrow<X>(x));
      const Chunk y = normed(x, chunk);
      if (has_scales) {
        row.write(p.out, chunk, to_quantized(y * store_scale(row, chunk, y, amax), p.out.dtype));
      } else if (may_cast && is_fp8(p.out.dtype)) {
        row.write(p.out, chunk, to_fp8(y * static_factor, p.out.dtype));
      } else {
        row.write(p.out, chunk, narrow<X>(y));
      }
    });
  }

  // Stores the scale of the row or group that holds this chunk, and returns its reciprocal.
  static AL_DEVICE float store_scale(const Row& row, int chunk, const Chunk& y, float amax) {
    const Params& p = row.p;
    const int column = row.column(chunk);
    int group = 0;
    if (p.group_size) {
      amax = subwarp_reduce<128 / kChunk>(max_abs(y), Max{}, p.group_size / kChunk);
      group = column >> (31 - __clz(p.group_size));
    }
    const DynamicScale scale(amax, p.rule);
    if (column == group * p.group_size && column < row.width) {
      scale.store_as(p.scales.dtype, p.scales.at(row.token, row.head, group));
    }
    return scale.reciprocal();
  }
};

// A row takes up to kMaxLanes lanes, each holding kChunks; only a wider one takes more. The forms
// that hold no residual have their registers capped so that kResidentBlocks such rows are
// resident.
template <int kMaxLanes, int kChunks, int kResidentBlocks>
void launch_norm(const NormParams& p, const Stream& stream) {
  using enum NormForm;
  constexpr int kWideLanes = kMaxNormWidth / (2 * kChunks * kChunk);
  const bool is_wide = p.width > kMaxLanes * kChunks * kChunk, casts = p.out.dtype != p.input.dtype;
  const auto do_anything = [&]<class X>(X) {
    if (!p.is_aligned) return Norm<X, kOdd, kWideLanes, kChunks>::launch(p, stream);
    if (is_wide) return Norm<X, kWide, kWideLanes, kChunks>::launch(p, stream);
    Norm<X, kAny, kMaxLanes, kChunks>::launch(p, stream);
  };
  if (p.input.dtype == DType::kF32) return do_anything(float{});
  with_16bit_type(p.input.dtype, [&]<class X>(X x) {
    const bool is_usual = p.bias ? !casts : p.weight && p.weight_dtype == p.input.dtype;
    if (!p.is_aligned || !is_usual || (is_wide && (p.bias || p.residual || casts)))
      return do_anything(x);
    if (is_wide) return Norm<X, kWideRms, kWideLanes, kChunks>::launch(p, stream);
    if (p.bias) return Norm<X, kLayer, kMaxLanes, kChunks, kResidentBlocks>::launch(p, stream);
    if (p.residual && p.scales)
      return Norm<X, kAddScaledRms, kMaxLanes, kChunks>::launch(p, stream);
    if (p.residual) return Norm<X, kAddRms, kMaxLanes, kChunks>::launch(p, stream);
    if (p.scales)
      return Norm<X, kScaledRms, kMaxLanes, kChunks, kResidentBlocks>::launch(p, stream);
    Norm<X, kRms, kMaxLanes, kChunks, kResidentBlocks>::launch(p, stream);
  });
}

}  // namespace aiter_like
