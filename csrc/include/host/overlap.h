// Whether two strided tensors share memory. The answer is exact, so interleaved views do not.
#pragma once

#include <algorithm>

#include "host/tensor.h"

namespace aiter_like {

// The sums of each axis's step, taken from 0 to `most` times. They are kept by falling step.
class Steps {
 public:
  // Adds a tensor's axes, in bytes, and returns the distance from its first byte to its last.
  int64_t add(const TensorView& t) {
    int64_t reach = add(1, t.item_bytes - 1);
    for (int i = 0; i < t.rank; ++i) reach += add(t.strides[i] * t.item_bytes, t.shape[i] - 1);
    return reach;
  }

  // Whether `sum` is one of them. `reach` is the largest, from axis `first` on. Views of one
  // tensor leave at most two counts to try for each axis.
  bool make(int64_t sum, int64_t reach, int first = 0) const {
    if (first == count_) return sum == 0;
    const auto [step, most] = axes_[first];
    const int64_t rest = reach - step * most;
    for (int64_t n = std::min(most, sum / step); n >= 0 && sum - n * step <= rest; --n) {
      if (make(sum - n * step, rest, first + 1)) return true;
    }
    return false;
  }

 private:
  struct Axis {
    int64_t step, most;
  };

  int64_t add(int64_t step, int64_t most) {
    if (step == 0 || most == 0) return 0;
    int at = 0;
    while (at < count_ && axes_[at].step > step) ++at;
    if (at == count_ || axes_[at].step != step) {
      for (int i = count_++; i > at; --i) axes_[i] = axes_[i - 1];
      axes_[at] = {step, 0};
    }
    axes_[at].most += most;
    return step * most;
  }

  Axis axes_[2 * TensorView::kMaxRank + 1];
  int count_ = 0;
};

// Counting up from a's first byte and down from b's last, the two meet if their steps together make
// the distance between those bytes.
inline bool overlap(const TensorView& a, const TensorView& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  Steps steps;
  const int64_t a_reach = steps.add(a), b_reach = steps.add(b);
  const int64_t distance = intptr_t(b.data) + b_reach - intptr_t(a.data);
  return distance >= 0 && steps.make(distance, a_reach + b_reach);
}

// Whether each element of `a` is the element of `b` with the same index.
inline bool is_same_view(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.item_bytes != b.item_bytes || a.rank != b.rank) return false;
  for (int i = 0; i < a.rank; ++i) {
    if (a.shape[i] != b.shape[i] || (a.shape[i] > 1 && a.strides[i] != b.strides[i])) return false;
  }
  return true;
}

}  // namespace aiter_like
