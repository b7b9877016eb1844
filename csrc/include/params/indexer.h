// The indexer of sparse attention: one score for each query token and each key that it may see.
#pragma once

#include "params/quantize.h"
#include "params/schedule.h"

namespace aiter_like {

constexpr int kIndexerDim = 128, kIndexerMaxHeads = 128;

// Ragged keys are one page without a table, and belong to no request.
struct IndexerParams {
  Strided<2> q;             // [tokens, heads, kIndexerDim], 16-bit or e4m3
  Strided<2> weights;       // [tokens, heads], 16-bit or fp32
  QuantizedRows quantized;  // [pages, page_size, kIndexerDim], e4m3 or e2m1
  Strided<3> scales;        // [pages, page_size, 1] of fp32, or for e2m1 [..., 4] of e8m0
  bool is_aligned;          // every run of a key starts at a multiple of 16 bytes
  Strided<2> page_table;
  FastDiv page_size;
  Bound pages;
  Requests requests;
  Indices key_begins, key_ends;  // [tokens], for ragged keys
  int most_keys;                 // that both the keys of a request and a row of `out` hold
  Fault overrun, bad_begin;
  Strided<1> out;  // [tokens, width], fp32
  int width;

  AL_HOST_DEVICE bool is_ragged() const { return bool(key_ends); }
};

void launch(const IndexerParams& params, const Stream& stream);

}  // namespace aiter_like
