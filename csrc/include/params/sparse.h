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

struct SparseMLAParams {
  enum Source { kQueries, kCache, kExtraCache };

  DType dtype;  // of the matrix products' operands
  RowSource sources[3];
  bool has_fp8;          // in any source
  SlotList lists[2];     // into the two caches
  int extra_begin;       // the key at which the second list starts: no tile holds keys of both
  bool skips_bad_slots;  // a slot past its cache is padding, not a fault
  Requests requests;
  Schedule schedule;
  AttentionOutput output;
  Strided<2> max_logits;  // [tokens, heads], optional; it starts as -inf
  float sm_scale;
  Profiler profiler;
};

void launch(const SparseMLAParams& params, const Stream& stream);

}  // namespace aiter_like
