// Multi-head latent attention: every head of a query scores one shared key row, latent part then
// rope part, and the value is the start of that same row.
#pragma once

#include "params/schedule.h"

namespace aiter_like {

constexpr int kMLAMaxLatent = 512, kMLAMaxRope = 64, kMLAMaxValue = 512;
constexpr int kMLALeastGroup = 32;  // of columns that share a scale; larger groups are multiples

// One part of the query or key rows, addressed by (token, head) or by (page, row of the page).
struct RowField {
  Strided<2> data;    // 16-bit, or fp8 codes
  Strided<3> scales;  // of the codes, one per group, in fp32 or e8m0. One for all has zero strides
  FastDiv group_size;
  int width;
};

struct RowSource {
  RowField latent, rope;
};

struct PageList {
  Strided<2> table;  // [batch, entries]; if flat, the first stride is zero
  Indices indptr;    // [batch + 1], for a flat table
  int entries;
  FastDiv page_size;
  Bound pages;
  Fault overrun;  // a request has more keys than its pages hold
};

struct MLAParams {
  enum Source { kQueries, kCache };

  DType dtype;  // of the matrix products' operands
  RowSource sources[2];
  bool has_fp8;  // in any source
  PageList page_list;
  Requests requests;
  Schedule schedule;
  AttentionOutput output;
  float sm_scale;
  Profiler profiler;
};

// A kernel that the vendor's tree offers.
struct MLATile {
  int rows, keys;
  int blocks_per_unit;  // resident on one compute unit
  bool is_narrow = rows <= 16;
};

constexpr int kMLAMostTileKeys = 64;  // every kernel's number of keys divides this

MLATile mla_tile(int64_t rows);  // of the kernel that best serves so many rows for a request
void launch(const MLAParams& params, const Stream& stream);

}  // namespace aiter_like
