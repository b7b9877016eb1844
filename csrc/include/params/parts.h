// Moving the parts of each token (queries, keys, values, or slices of them) to where they belong.
// RoPE and the cache writers with untransposed layouts are all lists of such parts.
#pragma once

#include "params/cache.h"
#include "params/scaling.h"

namespace aiter_like {

constexpr int kPairRun = 4;  // pairs whose angles are fetched at once

// Where each token goes in a paged cache: by its slot, or through a page table, or (with neither)
// nowhere.
struct Placement {
  PagedSlots paged;                  // with a page table, only its page_size is set
  Indices batch_indices, positions;  // [tokens]; a negative batch index is padding
  Indices indptr, pages;             // [batch + 1], [entries]; a negative page is padding
  Bound batch, entries, page_count;
  Fault past_request;
};

struct Part {
  // An item is a chunk from each half of a row.
  static constexpr int kItemElements = 16;

  Strided<2> from;  // [tokens, heads, width], 16-bit
  Strided<3> to;    // [pages, page_size, heads, width] or [tokens, 1, heads, width]; also fp8
  StaticScale scale;
  FastDiv row_items;
  int heads, width, half;  // the second half starts at column `half`
  bool rotates, is_paged;

  // Describes a single plain row as `pieces` heads, where it divides into whole items.
  void split_lone_head(int pieces) {
    if (heads != 1 || rotates || width % (pieces * kItemElements) != 0) return;
    heads = pieces, width /= pieces, half = width / 2;
    row_items = FastDiv::by(width / kItemElements);
    from.byte_stride[1] = width * 2;
    to.byte_stride[2] = width * (is_fp8(to.dtype) ? 1 : 2);
  }
};

struct PartsParams {
  static constexpr int kMaxParts = 5;

  DType dtype;
  bool is_aligned;     // every half row is made of whole, aligned chunks of 8
  bool keeps_padding;  // a token with no place in the cache still has its dense parts written
  bool is_neox;
  int pairs;  // in each part that rotates
  int tokens, token_items;
  Placement placement;
  Part parts[kMaxParts];  // unused ones have no heads
};

}  // namespace aiter_like
