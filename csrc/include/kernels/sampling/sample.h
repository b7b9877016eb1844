// Draws a token for each output, a block to each.
//
// Top-k and min-p give a threshold outright. Top-p is rejection sampling: a token is drawn, and
// stands if the larger ones weigh less than p. If not, it and all below it are outside the nucleus,
// so the next draw is among the larger ones. The threshold rises in every round, which bounds the
// loop, and the mass halves on average. Bound by latency.
#pragma once

#include "kernels/sampling/distribution.h"
#include "kernels/sampling/philox.h"

namespace aiter_like {

// Writes `draw(row)` for this block's output. A row that is absent or has no mass gives token 0.
template <class Draw>
AL_DEVICE void write_draw(const Draws& draws, Draw draw) {
  const int output = blockIdx.x;
  const int64_t row = draws.rows ? draws.rows[output] : output;
  const int token = draws.row_bound.holds_unless_padding(row) ? draw(int(row)) : kNoToken;
  if (threadIdx.x != 0) return;
  if (draws.tokens.dtype == DType::kI64) {
    *draws.tokens.at<int64_t>(output) = max(token, 0);
  } else {
    *draws.tokens.at<int32_t>(output) = max(token, 0);
  }
  if (draws.valid) *draws.valid.at<bool>(output) = token != kNoToken;
}

AL_DEVICE float just_above(float score) { return score_of(key_of(score) + 1); }

template <int kResidentBlocks>
struct Sample : RowKernel {
  static constexpr int kMinBlocks = kResidentBlocks;

  struct Shared : RowKernel::Shared {
    Philox random;  // there are no registers to spare
  };

  static AL_DEVICE void run(const SampleParams& p, Shared& shared) {
    if (threadIdx.x == blockDim.x - 1) shared.random = Philox(p.random, blockIdx.x);
    write_draw(p.draws, [&](int index) {
      const ScoreRow row = ScoreRow::of(p.vocabulary.scores, index);
      Distribution tokens(row, p.vocabulary, index, shared);

      const float top_p = p.top_p[index], min_p = p.min_p[index];
      if (top_p != top_p) p.top_p.bad_entry.report();
      if (min_p != min_p) p.min_p.bad_entry.report();
      const bool has_top_p = top_p < 1;
      float limit = has_top_p && p.is_joint ? top_p * tokens.mass() : top_p;
      float threshold =
          min_p > 0 ? fminf(min_p, 1) * tokens.top() : tokens.threshold_of_top_k(p.top_k[index]);

      int token = kNoToken;
      AL_NO_UNROLL
      for (int round = 0; round < row.length; ++round) {
        tokens.raise_threshold(threshold);
        if (has_top_p) {
          const float mass = tokens.mass();
          if (round == 0 && !p.is_joint) limit *= mass;
          if (round > 0 && mass < limit) break;
        }
        token = tokens.draw(shared.random.uniforms(round));
        if (token == kNoToken || !has_top_p || tokens.surely_within(row[token], limit)) break;
        threshold = just_above(row[token]);
      }
      return token;
    });
  }
};

// The same with the caller's uniforms, one a round.
struct SampleWithUniforms : RowKernel {
  static AL_DEVICE void run(const SampleWithUniformsParams& p, Shared& shared) {
    write_draw(p.draws, [&](int index) {
      const ScoreRow row = ScoreRow::of(p.vocabulary.scores, index);
      Distribution tokens(row, p.vocabulary, index, shared);
      const float top_p = p.top_p[index];
      if (top_p != top_p) p.top_p.bad_entry.report();
      const bool rejects = p.rounds > 1 && top_p < 1;
      const float limit = rejects ? top_p * tokens.mass() : 0;
      AL_NO_UNROLL
      for (int round = 0;; ++round) {
        const float uniform = *p.uniforms.at<float>(round, blockIdx.x);
        if (!(uniform >= 0 && uniform <= 1)) return p.bad_uniform.report(), kNoToken;
        const int token = tokens.locate(uniform);
        if (token == kNoToken || !rejects || round + 1 == p.rounds) return token;
        if (tokens.surely_within(row[token], limit)) return token;
        tokens.raise_threshold(just_above(row[token]));
        if (tokens.mass() < limit) return token;
      }
    });
  }
};

template <class Kernel, class Params>
void launch_draws(const Params& p, const Stream& stream) {
  if (p.draws.count == 0) return;
  summarize_rows(p.vocabulary, stream);
  launch_kernel<Kernel>({p.draws.count, 1, Kernel::threads_for(p.vocabulary)}, p,
                        Kernel::stream_for(p.draws.count, stream));
}

}  // namespace aiter_like
