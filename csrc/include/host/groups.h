// Checks that the ops which quantise in groups share.
#pragma once

#include <bit>

#include "host/call.h"
#include "params/cache.h"

namespace aiter_like {

// `name` is the argument that gives the group size.
inline int log2_group_size(const Call& call, const char* name, int64_t group_size, int64_t width) {
  call.require((group_size == 32 || group_size == 64 || group_size == 128) && width > 0 &&
                   width % group_size == 0,
               name, " must be 32, 64 or 128 and divide the width, ", width, ", got ", group_size);
  return std::countr_zero(uint64_t(group_size));
}

// `t` is [pages, page_size, heads, groups], or the same with the groups as [groups / 4, 4].
inline GroupScales group_scales(const TensorView& t) {
  const int64_t second = t.stride(-1) * t.item_bytes;
  const int64_t fifth = t.rank == 5 ? t.stride(3) * t.item_bytes : 4 * second;
  const int64_t reach = (t.size(-1) - 1) * second + (t.rank == 5 ? (t.size(3) - 1) * fifth : 0);
  check(t).require(reach <= UINT32_MAX, "have a row's scales within 2^32 bytes, got ", reach);
  return {strided<3>(t), uint32_t(second), uint32_t(fifth)};
}

// Scales that an op writes, one per row if group_size is 0, as [rows, 1, groups]. Shuffled scales
// have the same shape, but their memory is ordered [groups, rows].
inline TensorView written_scales(TensorView scales, Dim rows, int64_t width, int64_t group_size,
                                 bool is_shuffled) {
  check(scales)
      .shape({rows, Dim("groups", group_size ? width / group_size : 1)})
      .dtype({DType::kF32, DType::kE8M0, DType::kU8})
      .writable();
  if (is_shuffled) {
    check(scales).contiguous().require(
        scales.dtype == DType::kF32 || group_size != 32,
        "be float32 to be shuffled in groups of 32: AMD's swizzle of e8m0 scales is not supported");
    scales.strides[0] = 1;
    scales.strides[1] = rows;
  }
  return scales.unsqueeze(1);
}

}  // namespace aiter_like
