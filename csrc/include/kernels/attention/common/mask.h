// The mask policy: which keys a query row sees. Every main loop masks in the same two steps:
//
//   visible = valid_keys & Mask::range(p, tile, row).bits_from(first_key);  // a bit for each key
//   apply_mask<Layout>(scores_of_the_row, visible);
//
// `valid_keys` comes from the key source, and is 0 for a key that does not exist. A custom mask
// (custom_mask.h) gives one more word to AND in.
#pragma once

#include "kernels/attention/common/tile.h"

namespace aiter_like {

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

template <Features kHas>
struct Mask {
  using Range = KeyRange<bool(kHas& kWindow)>;
  static constexpr bool kHidesKeys = !(kHas & kSlotList);  // a list has only visible keys

  static AL_DEVICE bool is_custom(const auto& p) { return (kHas & kCustomMask) && p.mask.is_given; }

  // The first key that a query at this position sees. It may be negative.
  static AL_DEVICE int window_begin(const AttentionCore& p, int position) {
    return !(kHas & kWindow) || p.requests.window_left < 0 ? 0 : position - p.requests.window_left;
  }

  static AL_DEVICE Range range(const auto& p, const CtaTile& tile, int row) {
    if (!kHidesKeys) return {0, INT32_MAX};
    const int position = tile.position(p, row);
    const int ahead = p.requests.window_right;
    const int end = kHas & kWindow ? min(position + 1 + ahead, tile.keys) : position + 1;
    return {window_begin(p, position), ahead < 0 ? tile.keys : end};
  }

  // The keys that all rows from `first_row` to `last_row` see. They need no mask.
  static AL_DEVICE Range common_range(const auto& p, const CtaTile& tile, int first_row,
                                      int last_row) {
    return {range(p, tile, last_row).begin, range(p, tile, first_row).end};
  }
};

// Sets hidden keys' scores to -inf, in kCount scores from `first` on. Of those, a lane's i-th is
// for the key with bit Layout::lane_key() + Layout::key(i) of `visible`.
template <class Layout, int kCount = 0, int kScores, class Bits>
AL_DEVICE void apply_mask(Floats<kScores>& scores, Bits visible, int first = 0) {
  visible >>= Layout::lane_key();
  AL_UNROLL
  for (int i = 0; i < (kCount ? kCount : kScores); ++i) {
    if (!(visible >> Layout::key(i) & 1)) scores[first + i] = -kInfinity;
  }
}

}  // namespace aiter_like
