// The element format policy: what a cache's rows may hold.
#pragma once

#include "kernels/attention/common/tile.h"

namespace aiter_like {

// The fp8 format that this GPU converts in hardware, if any.
constexpr Features kNativeFp8 = format_feature(kNativeE4M3) & kAnyFp8;

template <Features kHas>
struct Format {
  static constexpr bool kHasFp8 = kHas & (kAnyFp8 | kE5M2Rows), kHas16Bit = kHas & k16BitRows;
  static constexpr bool kIsNarrow = kHas & kNarrowHeads;

  static AL_DEVICE bool is_fp8(DType dtype) {
    return !kHas16Bit || (kHasFp8 && aiter_like::is_fp8(dtype));
  }

  static AL_DEVICE bool is_nvfp4(const auto& p) {
    return (kHas & kNvfp4Rows) && p.k.dtype == DType::kE2M1x2;
  }

  static AL_DEVICE bool has_row_scales(const auto& p) {
    return (kHas & kRowScales) && p.k_scales.dtype == DType::kF32;
  }

  static AL_DEVICE bool has_fp8_queries(const auto& p) {
    return (kHas & kFp8Queries) && aiter_like::is_fp8(p.q.dtype);
  }

  // Only a call with an fp8 cache may have it, and partial results are never fp8.
  static AL_DEVICE bool has_fp8_output(const AttentionCore& p, const WorkItem& item) {
    return kHasFp8 && aiter_like::is_fp8(p.output.out.dtype) && item.partial < 0;
  }

  static AL_DEVICE bool needs_rope(const auto& p) {
    return (kHas & kUnrotatedRows) && p.rope.is_given;
  }
};

template <class X>
constexpr DType kDTypeOf = std::is_same_v<X, bf16> ? DType::kBF16 : DType::kF16;

// For e5m2, which is fp16's upper byte. Without a negative zero its bias is one more, it has no
// infinity, and 0x80 is NaN.
template <int kCount>
AL_DEVICE Floats<kCount> from_e5m2(const Packed<fp8, kCount>& quantized, DType dtype) {
  Floats<kCount> x;
  AL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const uint32_t code = quantized.word[i / 4] >> i % 4 * 8 & 0xFF;
    const float tiny = bit_cast<float>((code & 0x80) << 24 | (code & 0x7F) << 21);
    x[i] = dtype == DType::kE5M2 ? widen(fp16{uint16_t(code << 8)})
           : code == 0x80        ? __builtin_nanf("")
                                 : tiny * 0x1p111f;
  }
  return x;
}

// Writes 16 fp8 values as 16-bit ones, which hold them exactly, 8 to each address.
template <class X>
AL_DEVICE void store_widened(X* low, X* high, Packed<fp8, 16> values, DType dtype,
                             float scale = 1) {
  if (dtype == kNativeE4M3) [[likely]] {
    store(low, narrow<X>(from_e4m3(Packed<fp8, 8>{values.word[0], values.word[1]}, dtype) * scale));
    store(high,
          narrow<X>(from_e4m3(Packed<fp8, 8>{values.word[2], values.word[3]}, dtype) * scale));
    return;
  }
  // A real loop keeps this path small.
  AL_NO_UNROLL
  for (int i = 0; i < 16; i += 4) {
    const Packed<fp8, 4> four{values.word[0]};
    store((i < 8 ? low : high) + i % 8,
          narrow<X>((dtype >= DType::kE5M2 ? from_e5m2(four, dtype) : from_e4m3(four, dtype)) *
                    scale));
    values = {values.word[1], values.word[2], values.word[3]};
  }
}

}  // namespace aiter_like
