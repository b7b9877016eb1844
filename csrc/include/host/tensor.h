// A borrowed tensor, valid for one op call.
#pragma once

#include <optional>
#include <utility>

#include "params/common.h"

namespace aiter_like {

struct TensorView {
  static constexpr int kMaxRank = 6;

  const char* op;    // the op and the argument, for error messages
  const char* name;  // (both come from the Python stub)
  char* data;
  DType dtype;
  int item_bytes;
  int rank;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank];  // in elements

  // A negative axis counts from the end.
  int64_t size(int axis) const { return shape[axis < 0 ? axis + rank : axis]; }
  int64_t stride(int axis) const { return strides[axis < 0 ? axis + rank : axis]; }

  int64_t numel() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
    return count;
  }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  // The view with one more axis, of size 1, before `axis`.
  TensorView unsqueeze(int axis) const {
    TensorView view = *this;
    for (int i = view.rank++; i > axis; --i) {
      view.shape[i] = shape[i - 1];
      view.strides[i] = strides[i - 1];
    }
    view.shape[axis] = 1;
    view.strides[axis] = 0;
    return view;
  }
};

using OptionalTensor = std::optional<TensorView>;

// [tokens, width] as [tokens, 1, width]. Other ranks stay as they are.
inline TensorView with_head_axis(const TensorView& t) { return t.rank == 2 ? t.unsqueeze(1) : t; }

inline TensorView transposed(TensorView view, int a, int b) {
  std::swap(view.shape[a], view.shape[b]);
  std::swap(view.strides[a], view.strides[b]);
  return view;
}

// `width` columns of the last axis, from `start` on.
inline TensorView columns(TensorView view, int64_t start, int64_t width) {
  if (view.data) view.data += start * view.stride(-1) * view.item_bytes;
  view.shape[view.rank - 1] = width;
  return view;
}

// The first kRank axes of a checked tensor, for a params struct.
template <int kRank>
Strided<kRank> strided(const TensorView& tensor) {
  Strided<kRank> view{tensor.data, {}, tensor.dtype};
  for (int axis = 0; axis < kRank; ++axis) {
    view.byte_stride[axis] = tensor.strides[axis] * tensor.item_bytes;
  }
  return view;
}

template <int kRank>
Strided<kRank> strided(const OptionalTensor& tensor) {
  return tensor ? strided<kRank>(*tensor) : Strided<kRank>{};
}

inline Indices indices(const TensorView& tensor) { return {strided<1>(tensor)}; }
inline Indices indices(const OptionalTensor& tensor) { return {strided<1>(tensor)}; }

}  // namespace aiter_like
