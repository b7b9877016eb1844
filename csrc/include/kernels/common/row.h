// A row held in registers by a subwarp.
#pragma once

#include "kernels/common/fp8.h"
#include "kernels/common/reduce.h"

namespace aiter_like {

constexpr int kChunk = 8;  // elements per access: 16 bytes of a 16-bit type

// The row is dealt out in chunks, one to each lane in turn, so every access is coalesced and a
// quantisation group lies in adjacent lanes. A row may be narrower than kWidth; the rest is zero.
// Functions that reduce need every lane of the wave, even those of subwarps with nothing to do.
template <int kSubwarpLanes, int kLaneChunks>
struct SubwarpRow {
  static constexpr int kLanes = kSubwarpLanes, kChunks = kLaneChunks;
  static constexpr int kWidth = kLanes * kChunks * kChunk;

  template <class X>
  using Raw = Array<Packed<X, kChunk>, kChunks>;
  using Values = Array<Floats<kChunk>, kChunks>;

  static AL_DEVICE int subwarp() { return threadIdx.x / kLanes; }
  static AL_DEVICE int lane() { return threadIdx.x % kLanes; }
  static AL_DEVICE int column(int chunk) { return (chunk * kLanes + lane()) * kChunk; }

  // A row may also start at column `first`, so that it ends with the last lane.
  static AL_DEVICE bool is_in_row(int chunk, int width, int first) {
    return column(chunk) >= first && column(chunk) - first < width;
  }

  template <class X>
  static AL_DEVICE Raw<X> load_row(const X* row, int width, int first = 0) {
    Raw<X> raw{};
    AL_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      if (is_in_row(c, width, first)) raw[c] = load<kChunk>(row + column(c) - first);
    }
    return raw;
  }

  template <class X>
  static AL_DEVICE Values widen_row(const Raw<X>& raw) {
    Values values;
    AL_UNROLL
    for (int c = 0; c < kChunks; ++c) values[c] = widen(raw[c]);
    return values;
  }

  template <class X>
  static AL_DEVICE void round_to(Values& values) {
    AL_UNROLL
    for (int c = 0; c < kChunks; ++c) values[c] = widen(narrow<X>(values[c]));
  }

  // x * rsqrt(mean(x^2) + eps) * weight
  template <class X>
  static AL_DEVICE void rms_norm(Values& values, const Raw<X>& weight, int width, float eps) {
    float squares = 0;
    AL_UNROLL
    for (int c = 0; c < kChunks; ++c) squares += sum_of_squares(values[c]);
    squares = subwarp_reduce<kLanes>(squares, Sum{});
    const float factor = fast_rsqrt(fmaf(squares, fast_reciprocal(float(width)), eps));
    AL_UNROLL
    for (int c = 0; c < kChunks; ++c) values[c] = values[c] * factor * widen(weight[c]);
  }

  // The largest magnitude in the group of 2^log2_group elements, up to 128, that holds this chunk.
  static AL_DEVICE float group_amax(const Floats<kChunk>& chunk, int log2_group) {
    static_assert(kLanes * kChunk >= 128);
    return subwarp_reduce<128 / kChunk>(max_abs(chunk), Max{}, (1 << log2_group) / kChunk);
  }

  // In the three stores, a subwarp with nothing to store passes width 0.
  template <class X>
  static AL_DEVICE void store_row(X* row, int width, const Values& values, int first = 0) {
    AL_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      if (is_in_row(c, width, first)) store(row + column(c) - first, narrow<X>(values[c]));
    }
  }

  // Each chunk is first multiplied by its factor.
  static AL_DEVICE void store_fp8(DType dtype, fp8* row, int width, const Values& values,
                                  const Floats<kChunks>& factors) {
    AL_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      if (column(c) < width) store(row + column(c), to_fp8(values[c] * factors[c], dtype));
    }
  }

  // Stores one byte per group, and returns the factors that bring the chunks into `dtype`'s range.
  static AL_DEVICE Floats<kChunks> store_e8m0_scales(DType dtype, uint8_t* scales, int width,
                                                     int log2_group, const Values& values) {
    Floats<kChunks> factors;
    AL_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      const E8M0 scale = E8M0::covering(group_amax(values[c], log2_group), dtype);
      const int group = column(c) >> log2_group;
      if (column(c) < width && group << log2_group == column(c)) scales[group] = scale.byte;
      factors[c] = scale.reciprocal();
    }
    return factors;
  }
};

}  // namespace aiter_like
