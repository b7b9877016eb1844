// From a token to its request, and to its place in a paged cache.
#pragma once

#include "params/parts.h"
#include "platform.h"

namespace aiter_like {

// The request whose range in `indptr` holds `token`, or -1.
AL_DEVICE int request_of(const Indices& indptr, int batch, int token) {
  int low = 0, high = batch + 1;  // ends as the first entry past the token
  while (low < high) {
    const int middle = low + (high - low) / 2;
    indptr[middle] <= token ? low = middle + 1 : high = middle;
  }
  return low <= batch ? low - 1 : -1;
}

// Reports a range of `indptr` that runs backwards, or lies outside what it points into. A search
// sees too few of them to tell. Each of `threads` threads calls this with its own number.
AL_DEVICE void check_indptr(const Indices& indptr, int batch, const Bound& within, int64_t thread,
                            int64_t threads) {
  AL_NO_UNROLL
  for (int64_t request = thread; request < batch; request += threads) {
    const int64_t begin = indptr[request], end = indptr[request + 1];
    if ((begin < 0) | (end < begin) | (end > within.size)) within.fault.report();
  }
}

struct alignas(8) Place {
  int page = -1, row = 0;

  // False for padding, and after a fault.
  AL_DEVICE explicit operator bool() const { return page >= 0; }
};

// Bound::holds_unless_padding, in an order that needs the whole index at once. Testing the sign
// first lets the compiler put off the load of the low word, which doubles the wait.
AL_DEVICE bool is_inside(const Bound& bound, int64_t index) {
  if (uint64_t(index) < uint64_t(bound.size)) return true;
  if (index >= 0) bound.fault.report();
  return false;
}

AL_DEVICE Place place_of(const PagedSlots& p, int64_t slot) {
  if (!is_inside(p.capacity, slot)) return {};
  const auto [page, row] = p.page_size.divmod(slot);
  return {page, row};
}

// A row outside every request has no place.
AL_DEVICE Place place_of(const RequestRows& p, int token) {
  const int request = request_of(p.indptr, p.batch, token);
  if (request < 0) return {};
  const int64_t begin = p.indptr[request], start = p.starts ? p.starts[request] : 0;
  if (begin < 0) return {};  // `check_indptr` reports it
  const int64_t position = uint64_t(start) + token - begin;
  if ((start < 0) | (uint64_t(position) > kMaxCount)) return p.table_width.fault.report(), Place{};
  const auto [nth_page, row] = p.page_size.divmod(position);
  if (!p.table_width.holds(nth_page)) return {};
  const int64_t page = load_index(p.page_table.at(request, nth_page), p.page_table.dtype);
  return is_inside(p.page_count, page) ? Place{int(page), row} : Place{};
}

// Entry `token` of `indices`, or 0 if there are none.
AL_DEVICE PendingIndex start_load(const Indices& indices, int token) {
  return indices ? PendingIndex::load(indices.at(token), indices.dtype) : PendingIndex{0, 0};
}

// A token's own indices. Nothing waits for them until they are used, so other loads can start.
class TokenAddress {
 public:
  AL_DEVICE TokenAddress(const Placement& p, int token)
      : slot_(start_load(p.paged.slots, token)),
        request_(start_load(p.batch_indices, token)),
        position_(start_load(p.positions, token)) {}

  AL_DEVICE int64_t slot(const Placement& p) const { return slot_.value(p.paged.slots.dtype); }
  AL_DEVICE int64_t request(const Placement& p) const {
    return request_.value(p.batch_indices.dtype);
  }
  AL_DEVICE int64_t position(const Placement& p) const {
    return position_.value(p.positions.dtype);
  }
  AL_DEVICE bool is_padding() const { return (slot_.last | request_.last) < 0; }

 private:
  PendingIndex slot_, request_, position_;
};

// Has a block draw the start of the page table into the cache, a line for each thread, while the
// tokens' own indices are on their way. A small batch then waits for memory once, not three times.
AL_DEVICE void prefetch_page_table(const Placement& p) {
  if (!p.batch_indices) return;
  const int entry = threadIdx.x * 16;
  const auto prefetch = [](const char* address) {
    (void)*static_cast<const volatile char*>(address);
  };
  if (entry <= p.batch.size) prefetch(p.indptr.at(entry));
  if (entry < p.entries.size) prefetch(p.pages.at(entry));
}

// Without a cache, every token has a place.
AL_DEVICE Place locate(const Placement& p, const TokenAddress& address) {
  if (p.paged.slots) return place_of(p.paged, address.slot(p));
  if (!p.batch_indices) return {0, 0};
  const int64_t request = address.request(p), position = address.position(p);
  if ((uint64_t(request) >= uint64_t(p.batch.size)) | (uint64_t(position) > kMaxCount)) {
    if (is_inside(p.batch, request)) p.past_request.report();
    return {};
  }
  const int64_t begin = p.indptr[request], end = p.indptr[request + 1];
  const auto [nth_page, row] = p.paged.page_size.divmod(position);
  const int64_t entry = uint64_t(begin) + nth_page;
  if ((begin < 0) | (entry >= end)) {
    (begin < 0 || end < begin ? p.entries.fault : p.past_request).report();
    return {};
  }
  if (!p.entries.holds(entry)) return {};
  const int64_t page = p.pages[entry];
  return is_inside(p.page_count, page) ? Place{int(page), row} : Place{};
}

}  // namespace aiter_like
