// What a wave has accumulated so far for its rows: their softmax, and P V. For the kernels on
// mma.sync and the MFMAs that `Matrix` wraps, which take 32 keys at a time.
#pragma once

#include "kernels/attention/common/mask.h"

namespace aiter_like {

template <class Matrix, int kOutputs>
struct WaveAccumulator {
  using Scores = typename Matrix::Scores;
  using Visible = Array<uint32_t, Matrix::kLaneRows>;  // for each row, a bit for each key

  Array<typename Matrix::Output, kOutputs> output{};
  Array<OnlineSoftmax<Matrix>, Matrix::kLaneRows> softmax;

  // Masks the scores, shows each row of them to `see`, rescales the output, and returns P.
  AL_DEVICE auto softmax_step(Scores& scores, const Visible& visible, float scale, auto see) {
    Floats<Matrix::kLaneRows> factors;
    AL_UNROLL
    for (int r = 0; r < Matrix::kLaneRows; ++r) {
      if (~visible[r]) apply_mask<Matrix>(scores[r], visible[r]);
      see(r, scores[r]);
      factors[r] = softmax[r].update(scores[r], scale * kLog2E);
    }
    if (ballot(factors[0] != 1 || factors[Matrix::kLaneRows - 1] != 1)) {
      AL_UNROLL
      for (int i = 0; i < kOutputs * Matrix::kLaneRows; ++i) {
        auto& values = output[i / Matrix::kLaneRows][i % Matrix::kLaneRows];
        values = values * factors[i % Matrix::kLaneRows];
      }
    }
    return Matrix::to_probs(scores);
  }

  AL_DEVICE auto softmax_step(Scores& scores, const Visible& visible, float scale) {
    return softmax_step(scores, visible, scale, [](int, const auto&) {});
  }
};

}  // namespace aiter_like
