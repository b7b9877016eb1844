// Merges attention results over disjoint sets of keys, weighting each by its lse.
//
// A subwarp takes one (token, head) row, 8 columns per lane at a time. A lane reads its
// columns of every part before it writes them, so the output may be one of the parts. Bound by
// memory.
#pragma once

#include "kernels/attention/common/softmax.h"
#include "params/merge.h"

namespace aiter_like {

template <class X>
struct Merge {
  static constexpr int kThreads = 256, kLanes = 16, kRun = 8;

  static AL_DEVICE void run(const MergeParams& p) {
    const int row = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
    const int lane = threadIdx.x % kLanes, width = row < p.rows ? p.width : 0;
    const auto [token, head] = p.heads.divmod(row);
    float lse = 0;
    for (int column = lane * kRun; column < width; column += kLanes * kRun) {
      const float first_lse = *p.first_lse.at<float>(token, head);
      const auto first = load<kRun>(p.first_out.at<X>(token, head) + column);
      RunningMerge<kRun> merge;
      for (int part = 0; part < p.others; ++part) {
        merge.add(*p.other_lse.at<float>(part, token, head),
                  widen(load<kRun>(p.other_out.at<X>(part, token, head) + column)));
      }
      merge.add(first_lse, widen(first));
      store(p.out.at<X>(token, head) + column, narrow<X>(merge.result(p.sinks, head)));
      lse = merge.lse();
    }
    sync_wave();
    if (lane == 0 && width) *p.lse.at<float>(token, head) = lse;
  }
};

inline void launch_merge(const MergeParams& p, const Stream& stream) {
  const auto launch_as = [&]<class X>(X) {
    launch_kernel<Merge<X>>({ceil_div(p.rows, Merge<X>::kThreads / Merge<X>::kLanes)}, p, stream);
  };
  p.out.dtype == DType::kF32 ? launch_as(float{}) : with_16bit_type(p.out.dtype, launch_as);
}

}  // namespace aiter_like
