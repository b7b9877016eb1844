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
  static AL_DEVICE TokenRange range(const StateBatch& all, int index) {
    if (!all.qo_indptr) return {index, 1};
    const int64_t begin = index == all.batch ? 0 : all.qo_indptr[min(index, all.batch)];
    const int64_t end =
        index > all.batch ? all.tokens : all.qo_indptr[(index + 1) * (index < all.batch)];
    if (begin >= 0 && begin <= end && end <= all.tokens) return {int(begin), int(end - begin)};
    all.bad_indptr.report();
    return {0, 0};
  }

  static AL_DEVICE StateRequest read(const StateBatch& all, int index) {
    int64_t accepted = 0, slot = -1;
    bool has_state = true;
    if (index < all.batch) {
      if (all.num_accepted) accepted = all.num_accepted[index];
      const int column = accepted > 0 && accepted <= all.columns ? accepted - 1 : 0;
      slot = load_index(all.slots.at(index, column), all.slots.dtype);
      if (all.has_state) has_state = *all.has_state.at(index);
    }
    const auto [first, count] = range(all, index);
    if (count == 0 || !all.slot_bound.holds_unless_padding(slot)) {
      slot = -1;
    } else if (accepted && (accepted < 0 || accepted > all.columns || count > all.columns)) {
      all.bad_drafts.report(), slot = -1;
    }
    return {first, count, int(accepted), int(slot), has_state};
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
