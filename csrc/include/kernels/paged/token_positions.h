// Gives each appended token its request and its position: a thread per token, by binary search.
#pragma once

#include "kernels/common/placement.h"
#include "params/paged.h"

namespace aiter_like {

struct TokenPositions {
  static constexpr int kThreads = 256;

  static void launch(const TokenPositionsParams& p, const Stream& stream) {
    launch_kernel<TokenPositions>({ceil_div(p.tokens, kThreads)}, p, stream);
  }

  static AL_DEVICE void run(const TokenPositionsParams& p) {
    const int token = blockIdx.x * kThreads + threadIdx.x;
    check_indptr(p.indptr, p.batch, p.rows, token, round_up(p.tokens, kThreads));
    if (token >= p.tokens) return;
    const int request = request_of(p.indptr, p.batch, token);
    uint64_t position = 0;
    if (request >= 0) position = uint64_t(p.lengths[request]) - p.indptr[request + 1] + token;
    *p.batch_indices.at<int32_t>(token) = request;
    if (position > INT32_MAX) p.bad_length.report();
    *p.positions.at<int32_t>(token) = position <= INT32_MAX ? int32_t(position) : -1;
  }
};

}  // namespace aiter_like
