// out = act(gate) * up, in 16 bits or quantised in groups.
//
// A thread takes runs of 8 results, numbered row by row. Bound by memory: each byte moves once.
#pragma once

#include "kernels/activation/gating.h"

namespace aiter_like {

template <int kRuns>
struct GatedActivation {
  static constexpr int kThreads = 256, kMinBlocks = 4;

  template <class Kernel = GatedActivation>
  static void launch(const ActivationParams& p, const Stream& stream) {
    const int runs = p.rows * p.row_runs.divisor;
    launch_kernel<Kernel>({ceil_div(runs, kThreads * kRuns)}, p, stream);
  }

  static AL_DEVICE void run(const ActivationParams& p) {
    const bool is_interleaved = p.gating.is_interleaved;
    const int apart = kActivationRun * (is_interleaved ? 1 : p.row_runs.divisor);
    Array<RunPlace, kRuns> places;
    Array<Halves, kRuns> gate, up;
    AL_UNROLL
    for (int r = 0; r < kRuns; ++r) {
      places[r] = nth_run((blockIdx.x * kRuns + r) * kThreads + threadIdx.x, p.rows, p.row_runs);
      const char* const row = p.input.at(places[r].row);
      gate[r] = load_halves(row, places[r].column << is_interleaved);
      up[r] = load_halves(row, (places[r].column << is_interleaved) + apart);
    }
    const DType dtype = p.input.dtype;
    write_runs(p.out, gated(p.gating, widen_as(dtype, gate), widen_as(dtype, up)), places);
  }
};

}  // namespace aiter_like
