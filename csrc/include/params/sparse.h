// Sparse MLA: each query token is a request of its own, whose keys are a list of cache slots.
#pragma once

#include "params/mla.h"

namespace aiter_like {

struct SlotList {
  Strided<2> slots;  // [tokens, entries]
  Indices lens;      // [tokens]; if absent, whole rows count
  int entries;
  FastDiv page_size;
  Bound capacity;
  Fault bad_length;
};

struct SparseMLAParams : MLACore<2> {
  SlotList lists[2];      // into the two caches
  int extra_begin;        // the key at which the second list starts: no tile holds keys of both
  bool skips_bad_slots;   // a slot past its cache is padding, not a fault
  Strided<2> max_logits;  // [tokens, heads], optional; it starts as -inf
};

void launch(const SparseMLAParams& params, const Stream& stream);

}  // namespace aiter_like
