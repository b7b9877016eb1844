// Reads one request's lengths, and reports them if they are bad.
#pragma once

#include "params/schedule.h"
#include "platform.h"

namespace aiter_like {

struct Request {
  int first_token, tokens, keys;

  // Requests -1 and `batch` stand for the tokens before the first request and after the last.
  static AL_DEVICE Request read(const Requests& all, int index) {
    const bool is_real = index >= 0 && index < all.batch;
    int64_t begin = index, end = index + is_real;
    if (all.qo_indptr) {
      begin = index < 0 ? 0 : all.qo_indptr[index];
      end = index < all.batch ? all.qo_indptr[index + 1] : all.tokens;
      if (begin < 0 || end < begin || end > all.tokens) all.bad_indptr.report(), begin = end = 0;
    }
    int64_t keys = !is_real ? 0 : all.fixed_keys + (all.kv_lens ? all.kv_lens[index] : 0);
    if (is_real && all.key_indptr) {
      const int64_t from = all.key_indptr[index], to = all.key_indptr[index + 1];
      keys = from < 0 || to < from || to > all.fixed_keys ? -1 : to - from;
    }
    if (keys < 0 || keys > kMaxKeys) all.bad_length.report(), keys = 0;
    return {int(begin), int(end - begin), int(keys)};
  }

  // The same, but without tokens if the request belongs to another schedule.
  static AL_DEVICE Request as_scheduled(const Requests& all, int index) {
    Request request = read(all, index);
    if (request.tokens < all.fewest_tokens || request.tokens > all.most_tokens) request.tokens = 0;
    return request;
  }
};

}  // namespace aiter_like
