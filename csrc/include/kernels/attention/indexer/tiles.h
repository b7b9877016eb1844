// Cuts the query tokens into tiles, whose tokens share each load of keys.
#pragma once

#include "kernels/attention/indexer/inputs.h"

namespace aiter_like {

// Up to kTokens neighbouring tokens of one request. The host does not know how many tiles each
// request has, so request r begins at tile r + 1 + qo_indptr[r] / kTokens, and some are empty. As
// in `Request::read`, r runs from -1 to the batch size.
template <int kTokens>
struct TokenTile {
  int first_token, tokens;
  int request_index;
  Request request;

  static AL_HOST_DEVICE int count(const IndexerParams& p) {
    const Requests& all = p.requests;
    if (p.is_ragged() || kTokens == 1) return ceil_div(all.tokens, kTokens);
    return all.qo_indptr && all.tokens ? all.batch + 2 + all.tokens / kTokens : all.tokens;
  }

  static AL_DEVICE TokenTile at(const IndexerParams& p, int index) {
    const Requests& all = p.requests;
    if (p.is_ragged()) return {index * kTokens, min(kTokens, all.tokens - index * kTokens)};
    if (!all.qo_indptr || kTokens == 1) {
      const int request = all.qo_indptr ? request_of(all.qo_indptr, all.batch, index) : index;
      return {index, 1, request, Request::read(all, request)};
    }
    int low = -1, high = all.batch + 1;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      middle + uint32_t(all.qo_indptr[middle]) / kTokens < index ? low = middle : high = middle;
    }
    const Request request = Request::read(all, low);
    const int nth = index - low - 1 - request.first_token / kTokens;
    if (nth < 0 || nth >= ceil_div(request.tokens, kTokens)) return {0, 0, low, request};
    return {request.first_token + nth * kTokens, min(kTokens, request.tokens - nth * kTokens), low,
            request};
  }

  AL_DEVICE VisibleKeys keys_of(const IndexerParams& p, int token) const {
    if (token >= tokens) return {};
    return p.is_ragged() ? ragged_keys(p, first_token + token)
                         : causal_keys(p, request, first_token + token);
  }
};

}  // namespace aiter_like
