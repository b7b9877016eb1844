// The key source policy that makes the MLA kernels sparse. PagedKeys describes the interface.
#pragma once

#include "kernels/attention/common/paged_keys.h"
#include "params/sparse.h"

namespace aiter_like {

class SlotKeys {
 public:
  using Params = SparseMLAParams;

  // One row's largest score. A maximum has no order, so splits may join theirs atomically.
  class MaxLogit {
   public:
    template <int kCount>
    AL_DEVICE void see(const Floats<kCount>& scores) {
      top_ = fmaxf(top_, largest(scores));
    }

    template <class Layout>
    AL_DEVICE void finish(const Params& p, const CtaTile& tile, int row, bool is_writer) const {
      if (!p.max_logits) return;
      const int bits = bit_cast<int>(Layout::row_reduce(top_, Max{}) * p.sm_scale);
      if (!is_writer || row >= tile.rows) return;
      int* const to = p.max_logits.at<int>(tile.first_token, tile.query(p, row).head);
      if (bits >= 0) {
        atomicMax(to, bits);
      } else {
        atomicMin(reinterpret_cast<uint32_t*>(to), uint32_t(bits));
      }
    }

   private:
    float top_ = -kInfinity;
  };

  SlotKeys() = default;

  AL_DEVICE SlotKeys(const Params& p, const CtaTile& tile, int end) : token_(tile.request) {
    if (tile.key_begin >= end) return;
    first_end_ = min(length(p.lists[0]), end);
    extra_end_ = min(p.extra_begin + length(p.lists[1]), end);
  }

  static AL_DEVICE KeyTable table(const Params& p) {
    return {p.lists[0].slots, p.requests.batch, p.lists[0].entries};
  }

  static AL_DEVICE int source(const Params& p, int first_key) {
    return Params::kCache + (first_key >= source_end(p, Params::kCache));
  }

  static AL_DEVICE int source_end(const Params& p, int source) {
    return source == Params::kCache && p.lists[1].entries > 0 ? p.extra_begin : INT32_MAX;
  }

  AL_DEVICE KeyEntry find(const Params& p, int key, int source) const {
    const bool is_extra = source == Params::kExtraCache;
    const Strided<2>& slots = p.lists[is_extra].slots;
    return {slots.at(token_, is_extra ? key - p.extra_begin : key), slots.dtype,
            key < (is_extra ? extra_end_ : first_end_)};
  }

  AL_DEVICE PendingIndex look_up(const Params& p, int key, int source) const {
    return find(p, key, source).load();
  }

  static AL_DEVICE RowIndex place(const Params& p, int, PendingIndex entry, int source) {
    const SlotList& list = p.lists[source == Params::kExtraCache];
    const int64_t slot = entry.value(list.slots.dtype);
    const bool exists = uint64_t(slot) < uint64_t(list.capacity.size);
    if (slot >= list.capacity.size && !p.skips_bad_slots) list.capacity.fault.report();
    const auto [page, row] = list.page_size.divmod(exists ? slot : 0);
    return {exists ? page : -1, row};
  }

 private:
  AL_DEVICE int length(const SlotList& list) const {
    if (!list.lens) return list.entries;
    const int64_t length = list.lens[token_];
    if (length >= 0 && length <= list.entries) return length;
    list.bad_length.report();
    return length < 0 ? 0 : list.entries;
  }

  int token_ = 0, first_end_ = 0, extra_end_ = 0;
};

}  // namespace aiter_like
