// A matrix of 16-bit values in shared memory, in the 128-byte swizzle: panels of 64 columns, in
// which the eight 16-byte pieces of a row are permuted by the row's number.
#pragma once

#include "kernels/common/packed.h"

namespace aiter_like {

template <class X, int kRows, int kColumns>
struct SwizzledTile {
  static_assert(kRows % 8 == 0 && kColumns % 64 == 0);
  static constexpr int kPanelBytes = kRows * 128;

  alignas(16) X values[kRows * kColumns];

  static AL_DEVICE uint32_t offset(uint32_t row, uint32_t column) {
    return column / 64 * kPanelBytes + row * 128 + (column % 64 * 2 ^ row % 8 * 16);
  }

  AL_DEVICE X* at(int row, int column) {
    return reinterpret_cast<X*>(reinterpret_cast<char*>(values) + offset(row, column));
  }

  AL_DEVICE const X* at(int row, int column) const {
    return const_cast<SwizzledTile*>(this)->at(row, column);
  }
};

}  // namespace aiter_like
