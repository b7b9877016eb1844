// The element format policy: what a cache's rows may hold.
#pragma once

#include "kernels/attention/common/tile.h"

namespace aiter_like {

// The fp8 format that this GPU converts in hardware, if any.
constexpr Features kNativeFp8 = format_feature(kNativeE4M3) & kAnyFp8;

template <Features kHas>
struct Format {
  static constexpr bool kHasFp8 = kHas & kAnyFp8, kHas16Bit = kHas & k16BitRows;

  static AL_DEVICE bool is_fp8(DType dtype) {
    return !kHas16Bit || (kHasFp8 && aiter_like::is_fp8(dtype));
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

// Writes 16 e4m3 values as 16-bit ones, which hold them exactly, 8 to each address.
template <class X>
AL_DEVICE void store_widened(X* low, X* high, Packed<fp8, 16> values, DType dtype) {
  if (dtype == kNativeE4M3) [[likely]] {
    store(low, narrow<X>(from_e4m3(Packed<fp8, 8>{values.word[0], values.word[1]}, dtype)));
    store(high, narrow<X>(from_e4m3(Packed<fp8, 8>{values.word[2], values.word[3]}, dtype)));
    return;
  }
  // A real loop keeps this path small.
  AL_NO_UNROLL
  for (int i = 0; i < 16; i += 4) {
    store((i < 8 ? low : high) + i % 8,
          narrow<X>(from_e4m3(Packed<fp8, 4>{values.word[0]}, dtype)));
    values = {values.word[1], values.word[2], values.word[3]};
  }
}

}  // namespace aiter_like
