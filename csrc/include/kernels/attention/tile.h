// A block's view of one work item: its query rows, the keys that they see, and where results go.
#pragma once

#include "kernels/attention/sums.h"
#include "kernels/common/fp8.h"
#include "kernels/softmax/work.h"
#include "params/attention.h"

namespace aiter_like {

struct KeyRange {
  int begin, end;

  // A bit for each of the 32 keys from `first` on that lies in the range.
  AL_DEVICE uint32_t bits_from(int first) const {
    const auto below = [](int count) { return count >= 32 ? ~0u : (1u << max(count, 0)) - 1; };
    return below(end - first) & ~below(begin - first);
  }
};

// Where a row's results go.
struct RowPlace {
  void* values;
  float* lse;         // optional
  const float* sink;  // optional
};

struct HeadTile : WorkItem {
  int member;  // of the gang
  int first;   // row of the tile, among the request's rows for this KV head
  int rows;    // of the tile that exist

  struct Query {
    int token, head;  // the token is within the request
  };

  struct RowResult {
    void* destination;  // null if there is no such row
    float factor;       // for the accumulated values
  };

  // The item's `head_set` is already the member's.
  static AL_DEVICE HeadTile of_member(const AttentionParams& p, const WorkItem& item, int first,
                                      int member) {
    const int rows = min(item.tokens * p.group.divisor - first, p.schedule.shape.tile_rows);
    return {item, member, first, rows};
  }

  static AL_DEVICE HeadTile of(const AttentionParams& p, WorkItem item, int gang_size) {
    const int member = blockIdx.x % gang_size;
    item.head_set = item.head_set * gang_size + member;
    return of_member(p, item, uint32_t(item.first_row) / gang_size, member);
  }

  AL_DEVICE int kv_head() const { return head_set; }

  AL_DEVICE Query query(const AttentionParams& p, int row) const {
    const auto [token, head] = p.group.divmod(first + row);
    return {token, kv_head() * p.group.divisor + head};
  }

  AL_DEVICE const char* query_address(const AttentionParams& p, int row) const {
    const auto [token, head] = query(p, row);
    return row < rows ? p.q.at(first_token + token, head) : nullptr;
  }

  // The key that a row's token stands at.
  AL_DEVICE int position(const AttentionParams& p, int row) const {
    return keys - tokens + query(p, row).token;
  }

  AL_DEVICE KeyRange visible(const AttentionParams& p, int row) const {
    const int at = position(p, row), window = p.requests.window_left;
    return {window < 0 ? 0 : at - window, p.requests.causal ? at + 1 : keys};
  }

  // Of a row that exists.
  AL_DEVICE RowPlace place(const AttentionParams& p, int row) const {
    const AttentionOutput& o = p.output;
    const auto [token, head] = query(p, row);
    if (partial < 0) {
      return {o.out.at(first_token + token, head),
              o.lse ? o.lse.at<float>(first_token + token, head) : nullptr,
              o.sinks ? o.sinks + head : nullptr};
    }
    const int head_in_set = head - (kv_head() - member) * p.group.divisor;
    const int at = partial * p.schedule.shape.part_rows + token * p.requests.heads.divisor +
                   head_in_set - first_row;
    return {o.partial_out + int64_t{at} * o.width, o.partial_lse + at, nullptr};
  }

  // Stores a row's lse if `is_writer`.
  template <class Softmax>
  AL_DEVICE RowResult finish_row(const AttentionParams& p, int row, const Softmax& softmax,
                                 bool is_writer) const {
    const auto [lse, normalize] = softmax.finish(p.score_scale.of(kv_head()));
    const float factor = normalize * p.value_scale.of(kv_head());
    if (row >= rows) return {nullptr, 0};
    const RowPlace to = place(p, row);
    if (is_writer && to.lse) *to.lse = lse;
    return {to.values, factor * share_beside_sink(to.sink, 0, lse)};
  }
};

// The item that follows those in progress, for one thread of a block that works from the queue.
AL_DEVICE int take_from_queue(const AttentionParams& p) {
  const int gangs = p.schedule.shape.gangs, unit = gangs + atomicAdd(p.tickets, 1);
  return unit < p.schedule.summary->units ? gangs + unit : -1;
}

// A key's page and its row there. A key that does not exist reads as zeros, and no query sees it.
struct KeyPlace {
  int page = -1, row = 0;

  AL_DEVICE explicit operator bool() const { return page >= 0; }

  AL_DEVICE const char* in(const Strided<3>& cache, int kv_head) const {
    return *this ? cache.at(page, row, kv_head) : nullptr;
  }
};

// Finds a request's keys. Looking up and placing are apart, so that the page table can be read a
// tile ahead. Keys before the window of the request's first query may have been freed.
class KeyFinder {
 public:
  KeyFinder() = default;

  AL_DEVICE KeyFinder(const AttentionParams& p, const HeadTile& tile) {
    const KeyPages& all = p.key_pages;
    const int window = p.requests.window_left;
    if (tile.keys == 0) return;
    existing_ = {window < 0 ? 0 : tile.keys - tile.tokens - window, tile.keys};
    int64_t first = 0, end = all.entries;
    if (all.indptr) first = all.indptr[tile.request], end = all.indptr[tile.request + 1];
    if (first < 0 || end < first || end > (all.is_ragged ? p.requests.fixed_keys : all.entries)) {
      first = end = 0;
    }
    request_ = tile.request, first_ = first;
    const int64_t held = (end - first) * (all.is_ragged ? 1 : all.page_size.divisor);
    if (held >= tile.keys) return;
    if (!all.is_ragged) all.overrun.report();  // else the plan is stale, which the merge reports
    existing_.end = held;
  }

  // The key's page. A ragged key's row and page are the two words.
  AL_DEVICE PendingIndex look_up(const AttentionParams& p, int key) const {
    const KeyPages& all = p.key_pages;
    if (key < existing_.begin || key >= existing_.end) return {};
    if (all.is_ragged) return {first_ + key, 0};
    return PendingIndex::load(all.table.at(request_, first_ + all.page_size.div(key)),
                              all.table.dtype);
  }

  static AL_DEVICE KeyPlace place(const AttentionParams& p, int key, PendingIndex entry) {
    const KeyPages& all = p.key_pages;
    if (all.is_ragged) return {entry.last, entry.low};
    if (!all.pages.holds_unless_padding(entry.value(all.table.dtype))) return {};
    return {entry.low, all.page_size.divmod(key).remainder};
  }

 private:
  KeyRange existing_{};
  int request_ = 0, first_ = 0;
};

// Applies the soft cap to scores that are still to be multiplied by `scale`. tanh from an
// exponential cancels near 0, which matters only under a cap above kModestCap.
constexpr float kModestCap = 100;

template <bool kIsModest, int kCount>
AL_DEVICE void cap_scores(Floats<kCount>& scores, float scale, float cap) {
  const float inward = scale * fast_reciprocal(cap), outward = fast_reciprocal(inward);
  AL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const float x = scores[i] * inward, square = x * x;
    const float growth = fast_exp2(scores[i] * (2 * kLog2E * inward));
    const float far = fmaf(-2 * outward, fast_reciprocal(1 + growth), outward);
    const float near = scores[i] * fmaf(square, fmaf(square, 2.f / 15, -1.f / 3), 1.f);
    scores[i] = !kIsModest && square < 0.01f ? near : far;
  }
}

// Writes 16 e4m3 codes as 16-bit values, which hold them exactly, 8 to each address.
template <class X>
AL_DEVICE void store_expanded(X* low, X* high, Packed<fp8, 16> codes, DType dtype) {
  if (dtype == kNativeE4M3) [[likely]] {
    store(low, narrow<X>(from_e4m3(Packed<fp8, 8>{codes.word[0], codes.word[1]}, dtype)));
    store(high, narrow<X>(from_e4m3(Packed<fp8, 8>{codes.word[2], codes.word[3]}, dtype)));
    return;
  }
  AL_NO_UNROLL  // which keeps this path small
      for (int i = 0; i < 16; i += 4) {
    store((i < 8 ? low : high) + i % 8, narrow<X>(from_e4m3(Packed<fp8, 4>{codes.word[0]}, dtype)));
    codes = {codes.word[1], codes.word[2], codes.word[3]};
  }
}

}  // namespace aiter_like
