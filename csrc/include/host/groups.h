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

// From the address of a row's first scale, and the distances in bytes to its second and its fifth.
inline GroupScales group_scales(const Strided<3>& rows, int64_t second, int64_t fifth) {
  const auto [page, row, head] = rows.byte_stride;
  return {{rows.data, {page, row, head, fifth, second}, rows.dtype}};
}

// From [pages, page_size, heads, groups], or the same with the groups as [groups / 4, 4].
inline GroupScales group_scales(const TensorView& t) {
  if (t.rank == 5) return {strided<5>(t)};
  return group_scales(strided<3>(t), t.stride(3) * t.item_bytes, 4 * t.stride(3) * t.item_bytes);
}

// Scales that an op writes, one per row if group_size is 0, as [rows, 1, groups]. Shuffled scales
// have the same shape, but their memory is ordered [groups, rows].
inline Strided<3> written_scales(TensorView scales, Dim rows, int64_t width, int64_t group_size,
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
  return strided<3>(scales.unsqueeze(1));
}

}  // namespace aiter_like
