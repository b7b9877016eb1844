// The mask policy: which keys a query row sees. Every main loop masks in the same two steps:
//
//   visible = valid_keys & Mask::range(p, tile, row).bits_from(first_key);  // a bit for each key
//   apply_mask<Layout>(scores_of_the_row, visible);
//
// `valid_keys` comes from the key source, and is 0 for a key that does not exist. A loop that has
// kCustomMask also takes each 32 keys from `Mask::run`, and ANDs in `Mask::bits`.
#pragma once

#include "kernels/attention/common/request.h"
#include "kernels/attention/common/tile.h"

namespace aiter_like {

struct KeyRun {
  int first;        // key; past the end of a list, one that no request has
  bool is_partial;  // a list's bits hide some of it from some row
};

template <Features kHas>
struct Mask {
  static constexpr bool kIsCustom = kHas & kCustomMask;
  static constexpr bool kHidesKeys = !(kHas & kSlotList);  // a list has only visible keys
  using Range = KeyRange<kIsCustom || (kHas & kWindow)>;

  // The first key that a query at this position sees. It may be negative.
  static AL_DEVICE int window_begin(const AttentionCore& p, int position) {
    if (kIsCustom) return Request::first_key(p.requests, position);
    return !(kHas & kWindow) || p.requests.window_left < 0 ? 0 : position - p.requests.window_left;
  }

  static AL_DEVICE Range range(const auto& p, const CtaTile& tile, int row) {
    if (!kHidesKeys) return {0, INT32_MAX};
    const int position = tile.position(p, row), begin = window_begin(p, position);
    if (kIsCustom) return {begin, Request::end_key(p.requests, tile.request, position, tile.keys)};
    const int ahead = p.requests.window_right;
    const int end = kHas & kWindow ? min(position + 1 + ahead, tile.keys) : position + 1;
    return {begin, ahead < 0 ? tile.keys : end};
  }

  // The keys that all rows from `first_row` to `last_row` see, unless their run is partial.
  static AL_DEVICE Range common_range(const auto& p, const CtaTile& tile, int first_row,
                                      int last_row) {
    const int end = range(p, tile, first_row).end;
    return {range(p, tile, last_row).begin,
            has_tree(p, tile) ? min(end, tile.keys - tile.tokens) : end};
  }

  static AL_DEVICE bool has_list(const auto& p) {
    if constexpr (kIsCustom) return p.lists.words;
    return false;
  }

  static AL_DEVICE bool has_tree(const auto& p, const CtaTile& tile) {
    if constexpr (kIsCustom) return tile.tokens <= p.tree.columns;
    return false;
  }

  static AL_DEVICE bool has_bits(const auto& p) {
    if constexpr (kIsCustom) return p.lists.words || p.tree.columns;
    return false;
  }

  // What lies `at` this point of the item's range, up to the next multiple of 32.
  static AL_DEVICE KeyRun run(const auto& p, const CtaTile& tile, int at) {
    if constexpr (kIsCustom) {
      if (has_list(p)) {
        const uint32_t entry =
            at < tile.key_end ? p.lists.words[tile.list + uint32_t(at) / kRunKeys] : kMaxKeys;
        return {int((entry & ~1) + uint32_t(at) % kRunKeys), bool(entry & 1)};
      }
    }
    return {at, false};
  }

  // A row's words in a list. The tile's last row stands in for those after it.
  static AL_DEVICE const uint32_t* words(const auto& p, const CtaTile& tile, int row) {
    const auto [token, head] = p.group.divmod(tile.first + min(row, tile.rows - 1));
    return p.lists.words + tile.list + (1 + p.lists.row(token, head)) * p.lists.pitch(tile.keys);
  }

  // Of a row's `words`, that of the run which lies `at` a point of the item's range.
  static AL_DEVICE uint32_t word(const auto& p, const uint32_t* words, int at, int first_key) {
    return words[uint32_t(p.lists.is_sparse ? at : first_key) / kRunKeys];
  }

  // A bit for each key from `first_key` on that a tree does not hide from the row.
  static AL_DEVICE uint32_t tree_bits(const auto& p, const CtaTile& tile, int row, int first_key) {
    uint32_t visible = ~0u;
    if constexpr (kIsCustom) {
      const int column = first_key - (tile.keys - tile.tokens);
      if (has_tree(p, tile) && column > -kRunKeys) {
        const int token = tile.first_token + tile.query(p, min(row, tile.rows - 1)).token;
        AL_NO_UNROLL
        for (int i = max(-column, 0); i < min(tile.tokens - column, kRunKeys); ++i)
          visible &= ~(uint32_t{!*p.tree.entries.at(token, column + i)} << i);
      }
    }
    return visible;
  }

  // For the run that lies `at` a point, a bit for each key from `first_key` on that neither a list
  // nor a tree hides from the row.
  static AL_DEVICE uint32_t bits(const auto& p, const CtaTile& tile, int row, int at,
                                 int first_key) {
    uint32_t visible = ~0u;
    if constexpr (kIsCustom) {
      if (has_list(p) && at < tile.key_end)
        visible = word(p, words(p, tile, row), at, first_key) >> uint32_t(at) % kRunKeys;
    }
    return visible & tree_bits(p, tile, row, first_key);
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
