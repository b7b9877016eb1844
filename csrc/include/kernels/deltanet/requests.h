// Reads a request's tokens and slots, and reports them if they are bad.
#pragma once

#include "params/deltanet.h"
#include "platform.h"

namespace aiter_like {

struct StateRequest {
  int first_token, tokens;
  int accepted;  // positive if the tokens are drafts
  int slot;      // of the state that it starts from. Negative if its output is to be zeros
  bool has_state;

  // Requests `batch` and `batch + 1` stand for the tokens before the first and after the last.
  // Without drafts, no load waits for another.
  static AL_DEVICE StateRequest read(const StateBatch& all, int index) {
    const bool is_real = index < all.batch;
    PendingIndex first, next, first_slot;
    uint32_t has_state = 1;
    if (is_real) first_slot = PendingIndex::load(all.slots.at(index, 0), all.slots.dtype);
    if (is_real && all.has_state) has_state = *all.has_state.at<uint8_t>(index);
    if (all.qo_indptr) {
      first = PendingIndex::load(all.qo_indptr.at(min(index, all.batch)), all.qo_indptr.dtype);
      next = PendingIndex::load(all.qo_indptr.at(is_real ? index + 1 : 0), all.qo_indptr.dtype);
    }
    int64_t accepted = 0;
    if (is_real && all.num_accepted) [[unlikely]] {
      accepted = all.num_accepted[index];
      if (accepted > 1 && accepted <= all.columns)
        first_slot = PendingIndex::load(all.slots.at(index, int(accepted - 1)), all.slots.dtype);
    }
    const int64_t slot = first_slot.value(all.slots.dtype);
    int64_t begin = all.qo_indptr ? first.value(all.qo_indptr.dtype) : index;
    int64_t end = all.qo_indptr ? next.value(all.qo_indptr.dtype) : index + 1;
    if (!is_real) [[unlikely]]
      index == all.batch ? begin = 0 : end = all.tokens;
    if (begin < 0 || begin > end || end > all.tokens) [[unlikely]]
      all.bad_indptr.report(), begin = end = 0;

    StateRequest request{int(begin), int(end - begin), int(accepted), int(slot), has_state != 0};
    const bool has_room =
        uint64_t(accepted) <= uint64_t(all.columns) && (!accepted || request.tokens <= all.columns);
    if (begin == end || uint64_t(slot) >= uint64_t(all.slot_bound.size) || !has_room) [[unlikely]] {
      if (begin < end && all.slot_bound.holds_unless_padding(slot)) all.bad_drafts.report();
      request.slot = -1;
    }
    return request;
  }

  // For a batch without `qo_indptr` or drafts. `meanwhile` is called while the slot is on its way.
  static AL_DEVICE StateRequest read_decode(const StateBatch& all, int index, auto meanwhile) {
    const auto pending = PendingIndex::load(all.slots.at(index, 0), all.slots.dtype);
    const uint32_t has_state = all.has_state ? *all.has_state.at<uint8_t>(index) : 1;
    meanwhile();
    const int64_t slot = pending.value(all.slots.dtype);
    const bool is_in_pool = uint64_t(slot) < uint64_t(all.slot_bound.size);
    if (!is_in_pool) [[unlikely]]
      all.slot_bound.holds_unless_padding(slot);
    return {index, 1, 0, is_in_pool ? int(slot) : -1, has_state != 0};
  }

  AL_DEVICE bool is_prompt(int most_recurrent) const {
    return slot >= 0 && !accepted && tokens > most_recurrent;
  }
};

// A state to be saved after the first `offset` tokens of a request. An offset of 0 means none.
struct Checkpoint {
  int offset, slot;

  // `tokens` is the largest offset that the request allows.
  static AL_DEVICE Checkpoint read(const StateBatch& all, int request, int which, int tokens) {
    const auto entry = [&](const Strided<2>& table) {
      return load_index(table.at(request, which), table.dtype);
    };
    const int64_t offset = entry(all.checkpoint_offsets), slot = entry(all.checkpoint_slots);
    if (offset <= 0 || !all.checkpoint_bound.holds_unless_padding(slot)) return {};
    if (offset <= tokens && offset % kChunkTokens == 0) return {int(offset), int(slot)};
    all.bad_offset.report();
    return {};
  }
};

}  // namespace aiter_like
