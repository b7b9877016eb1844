// Gathers the fp8 values and scales of whole requests from a paged cache, without dequantising.
//
//   quantized, scales [pages, page_size, ...]  ->  [tokens, width] and [tokens, groups]
//
// A block first finds the places of its tokens, a thread for each. Then all threads copy, several
// runs at a time. Bound by memory.
#pragma once

#include "kernels/common/chunk.h"
#include "kernels/common/placement.h"
#include "params/quantize.h"

namespace aiter_like {

template <int kBlockThreads, int kTokens, int kRuns>
struct GatherQuantized {
  using Params = GatherQuantizedParams;
  using Run = Packed<fp8, kQuantizedRun>;
  static constexpr int kThreads = kBlockThreads;
  static_assert(kTokens <= kThreads);

  struct Shared {
    Place places[kTokens];
  };

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<GatherQuantized>({ceil_div(p.tokens, kTokens)}, p, stream);
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const RequestRows& all = p.requests;
    const int first_token = blockIdx.x * kTokens, token = first_token + threadIdx.x;
    if (threadIdx.x < kTokens)
      shared.places[threadIdx.x] = token < p.tokens ? place_of(all, token) : Place{};
    // The last threads come first, as they have no token to find.
    const int64_t blocks = gridDim.x, thread = (kThreads - 1 - threadIdx.x) * blocks + blockIdx.x;
    check_indptr(all.indptr, all.batch, all.rows, thread, blocks * kThreads);
    sync_block();
    const auto place_at = [&](int nth) { return nth < kTokens ? shared.places[nth] : Place{}; };

    // There are never more scales than runs, so one loop covers both.
    AL_NO_UNROLL
    for (int i = threadIdx.x; i < kTokens * p.token_runs.divisor; i += kThreads * kRuns) {
      Array<Run, kRuns> runs;
      Floats<kRuns> scales;
      AL_UNROLL
      for (int r = 0; r < kRuns; ++r) {
        const auto [nth, run] = p.token_runs.divmod(i + r * kThreads);
        if (const Place at = place_at(nth)) {
          runs[r] =
              load_run<Run>(p.quantized.run_at(at.page, at.row, run * kQuantizedRun), p.is_aligned);
          if (run < p.groups) scales[r] = *p.scales.at<float>(at.page, at.row, run);
        }
      }
      AL_UNROLL
      for (int r = 0; r < kRuns; ++r) {
        const auto [nth, run] = p.token_runs.divmod(i + r * kThreads);
        if (!place_at(nth)) continue;
        store_run(p.quantized_out.at(first_token + nth) + run * kQuantizedRun, p.is_aligned,
                  runs[r]);
        if (run < p.groups) p.scales_out.at<float>(first_token + nth)[run] = scales[r];
      }
    }
  }
};

}  // namespace aiter_like
