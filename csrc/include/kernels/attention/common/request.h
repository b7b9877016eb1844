// Reads one request's lengths, and finds the range of keys that each of its queries sees.
#pragma once

#include "params/schedule.h"
#include "platform.h"

namespace aiter_like {

// The first index in [begin, end] at which `holds` does; it is taken to hold at `end`.
template <class Predicate>
AL_DEVICE int first_where(int begin, int end, Predicate holds) {
  while (begin < end) {
    const int middle = begin + (end - begin) / 2;
    holds(middle) ? end = middle : begin = middle + 1;
  }
  return begin;
}

// Without kHasBegin it starts at key 0, which saves a register and the instructions that use it.
template <bool kHasBegin>
struct KeyRange {
  int begin, end;

  AL_DEVICE bool holds(int key) const { return (!kHasBegin || key >= begin) && key < end; }

  AL_DEVICE bool holds_all(int first, int count) const {
    return (!kHasBegin || first >= begin) && first + count <= end;
  }

  // A bit for each key from `first` on that lies in the range.
  template <class Bits = uint32_t>
  AL_DEVICE Bits bits_from(int first) const {
    const auto below = [](int count) {
      return count >= int(8 * sizeof(Bits)) ? ~Bits{0} : (Bits{1} << max(count, 0)) - 1;
    };
    return kHasBegin ? below(end - first) & ~below(begin - first) : below(end - first);
  }
};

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

  // The first key that a query at this position sees. It may be negative.
  static AL_DEVICE int first_key(const Requests& all, int position) {
    const int begin = all.window_left < 0 ? 0 : position - all.window_left;
    if (!all.chunk.divisor || position < 0) return begin;
    return max(begin, all.chunk.div(position) * all.chunk.divisor);
  }

  // The key after its last. Neither ever falls as the position rises.
  static AL_DEVICE int end_key(const Requests& all, int index, int position, int keys) {
    const int ahead = is_causal(all, index) ? 0 : all.window_right;
    int end = ahead < 0 ? keys : position + 1 + min(ahead, keys - position);
    AL_NO_UNROLL
    for (int i = 0; index >= 0 && i < all.ranges; ++i) {
      const auto [from, to] = bidirectional_range(all, index, i, keys);
      if (from <= position && position < to) end = max(end, to);
    }
    if (!all.chunk.divisor) return min(end, keys);
    return position < 0 ? 0
                        : min(min(end, keys), (all.chunk.div(position) + 1) * all.chunk.divisor);
  }

  // The keys that some row of a work tile sees, from a multiple of `alignment`.
  AL_DEVICE KeyRange<true> work_tile_keys(const Requests& all, int index, int first_row, int rows,
                                          int alignment) const {
    const int first = all.heads.div(first_row);
    const int last = min(all.heads.div(first_row + rows - 1), tokens - 1);
    const int begin = max(first_key(all, keys - tokens + first), 0) & -alignment;
    return {begin, max(end_key(all, index, keys - tokens + last, keys), begin)};
  }

  // Changes with what a plan reads of a request's mask.
  AL_DEVICE uint16_t digest(const Requests& all, int index) const {
    uint32_t sum = 0;
    AL_NO_UNROLL
    for (int i = 0; index >= 0 && i < all.ranges; ++i) {
      const auto [from, to] = bidirectional_range(all, index, i, keys);
      sum = ((sum + from) * 0x9E3779B1 + to) * 0x9E3779B1;
    }
    return sum >> 16 ^ is_causal(all, index);
  }

 private:
  static AL_DEVICE bool is_causal(const Requests& all, int index) {
    if (!all.causal || index < 0) return false;
    const char* const flag = all.causal.at(index);
    return all.causal.dtype <= DType::kU8 ? *flag : load_index(flag, all.causal.dtype);
  }

  static AL_DEVICE KeyRange<true> bidirectional_range(const Requests& all, int index, int i,
                                                      int keys) {
    const auto bound = [&](int side) {
      const int64_t key = load_index(all.bidirectional.at(index, i, side), all.bidirectional.dtype);
      return int(key < 0 ? 0 : key < keys ? key : keys);
    };
    return {bound(0), bound(1)};
  }
};

}  // namespace aiter_like
