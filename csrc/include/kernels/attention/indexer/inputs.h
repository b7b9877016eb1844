// What every kernel of the indexer reads: the keys that a token sees, their pages, and weights.
#pragma once

#include "kernels/attention/common/request.h"
#include "kernels/common/fp8.h"
#include "kernels/common/placement.h"
#include "params/indexer.h"

namespace aiter_like {

struct VisibleKeys {
  int begin = 0, end = 0;

  AL_DEVICE bool is_empty() const { return end <= begin; }
  AL_DEVICE bool holds(int key) const { return key >= begin && key < end; }
};

AL_DEVICE VisibleKeys ragged_keys(const IndexerParams& p, int token) {
  const int64_t begin = p.key_begins[token], end = p.key_ends[token];
  if ((begin < 0) | (begin > end)) return p.bad_begin.report(), VisibleKeys{};
  if (end > p.most_keys) p.overrun.report();
  return {int(min(begin, int64_t{p.most_keys})), int(min(end, int64_t{p.most_keys}))};
}

AL_DEVICE VisibleKeys causal_keys(const IndexerParams& p, const Request& request, int token) {
  if (request.keys > p.most_keys) p.overrun.report();
  const int later_tokens = request.first_token + request.tokens - 1 - token;
  if (token < request.first_token || later_tokens < 0) return {};
  return {0, max(min(request.keys - later_tokens, p.most_keys), 0)};
}

AL_DEVICE PendingIndex look_up_page(const IndexerParams& p, int request, int key) {
  if (p.is_ragged()) return {0, 0};
  return PendingIndex::load(p.page_table.at(request, p.page_size.div(key)), p.page_table.dtype);
}

AL_DEVICE Place place_of(const IndexerParams& p, int key, PendingIndex entry) {
  const int64_t page = entry.value(p.page_table.dtype);
  return is_inside(p.pages, page) ? Place{int(page), p.page_size.divmod(key).remainder} : Place{};
}

// The four e8m0 bytes of an MXFP4 key.
struct Mxfp4KeyScales {
  E8M0 largest;
  uint32_t gaps;  // a byte for each group: how far below that its exponent is

  AL_DEVICE explicit Mxfp4KeyScales(uint32_t bytes)
      : largest{max(max(bytes & 0xFF, bytes >> 8 & 0xFF), max(bytes >> 16 & 0xFF, bytes >> 24))},
        gaps(largest.byte * 0x01010101 - bytes) {}
};

AL_DEVICE float load_weight(const void* address, DType dtype) {
  if (dtype == DType::kF32) return *static_cast<const float*>(address);
  return dtype == DType::kBF16 ? widen(*static_cast<const bf16*>(address))
                               : widen(*static_cast<const fp16*>(address));
}

}  // namespace aiter_like
