// The key source policy for a page table or ragged keys. SlotKeys has the same interface.
//
// A key is found in two steps, so that the table can be read a tile ahead: `look_up` starts the
// load of its entry, and `place` waits for that.
#pragma once

#include "kernels/attention/common/mask.h"

namespace aiter_like {

// A key's page and its row there, or a query's token and head. A row that does not exist reads as
// zeros, and as a key it is hidden from every query.
struct RowIndex {
  int outer = -1, inner = 0;

  AL_DEVICE explicit operator bool() const { return outer >= 0; }

  AL_DEVICE const char* in(const Strided<3>& cache, int kv_head) const {
    return *this ? cache.at(outer, inner, kv_head) : nullptr;
  }
};

AL_DEVICE RowIndex query_index(const auto& p, const CtaTile& tile, int row) {
  const auto [token, head] = tile.query(p, row);
  return row < tile.rows ? RowIndex{tile.first_token + token, head} : RowIndex{};
}

// Where a key's page or slot is listed, unless the key is past the end.
struct KeyEntry {
  const char* address;
  DType dtype;
  bool exists;

  AL_DEVICE PendingIndex load() const {
    return exists ? PendingIndex::load(address, dtype) : PendingIndex{};
  }
};

// Where all keys are listed, for prefetching.
struct KeyTable {
  const Strided<2>& data;
  int rows, entries;
};

// A `source` says which cache a key is in. There is only one here, so these ignore it.
template <Features kHas>
class PagedKeys {
 public:
  // Is shown each row's scores. Only sparse attention has a use for them.
  struct MaxLogit {
    AL_DEVICE void see(const auto&) {}
    template <class Layout>
    AL_DEVICE void finish(const AttentionCore&, const CtaTile&, int, bool) const {}
  };

  PagedKeys() = default;  // has no keys

  // The request's keys before `end`. Those before its first query's window may have been freed.
  AL_DEVICE PagedKeys(const AttentionCore& p, const CtaTile& tile, int end) {
    const PageTable& all = p.page_table;
    if (end == 0) return;
    valid_ = {Mask<kHas>::window_begin(p, tile.keys - tile.tokens), end};
    int64_t first = 0, last = all.entries;
    if (all.indptr) first = all.indptr[tile.request], last = all.indptr[tile.request + 1];
    if (first < 0 || last < first || last > all.entries) first = last = 0;
    entries_ = all.table.at(tile.request, int(first));
    const int64_t held = (last - first) * all.page_size.divisor;
    if (held >= end) return;
    if (!is_ragged(p)) all.overrun.report();  // else the plan is stale, which the merge reports
    valid_.end = held;
  }

  static AL_DEVICE KeyTable table(const AttentionCore& p) {
    return {p.page_table.table, p.requests.batch, p.page_table.entries};
  }

  // The source of a tile of keys, and the key at which another takes over.
  static AL_DEVICE int source(const auto& p, int) { return p.kCache; }
  static AL_DEVICE int source_end(const AttentionCore&, int) { return INT32_MAX; }

  AL_DEVICE KeyEntry find(const AttentionCore& p, int key, int /*source*/ = 0) const {
    const PageTable& all = p.page_table;
    return {entries_ + uint32_t(all.page_size.div(key)) * all.table.byte_stride[1], all.table.dtype,
            valid_.holds(key)};
  }

  // A ragged key's row and page are the two words.
  AL_DEVICE PendingIndex look_up(const AttentionCore& p, int key, int /*source*/ = 0) const {
    if (!valid_.holds(key)) return {};
    if (is_ragged(p)) return {int(entries_ - p.page_table.table.data) + key, 0};
    return PendingIndex::load(find(p, key).address, p.page_table.table.dtype);
  }

  static AL_DEVICE RowIndex place(const AttentionCore& p, int key, PendingIndex entry,
                                  int /*source*/ = 0) {
    const PageTable& all = p.page_table;
    if (is_ragged(p)) return {entry.last, entry.low};
    const bool exists = all.pages.holds_unless_padding(entry.value(all.table.dtype));
    return {exists ? entry.low : -1, all.page_size.divmod(key).remainder};
  }

 private:
  static AL_DEVICE bool is_ragged(const AttentionCore& p) {
    return (kHas & kRagged) && p.page_table.is_ragged;
  }

  const char* entries_ = nullptr;  // the request's first
  typename Mask<kHas>::Range valid_{};
};

}  // namespace aiter_like
