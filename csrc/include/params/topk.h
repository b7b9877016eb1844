// The k largest scores of each row.
#pragma once

#include "params/scores.h"

namespace aiter_like {

constexpr int kMinTopKGroup = 8;  // scores to each entry of `maxima`, at the least

struct TopKParams {
  Scores input;
  Strided<1> values;                 // [rows, k], of the input's dtype, optional
  Strided<1> indices;                // [rows, k], int32 or int64
  Strided<1> positions;              // the same, optional: the indices with no offset or page table
  Strided<1> maxima;                 // scratch: [rows, width / kMinTopKGroup], fp32, optional
  Indices starts, lengths, offsets;  // [rows], each optional
  bool lengths_are_ends;
  Bound start_bound;
  Fault length_fault;
  Strided<2> page_table;             // [tables, max_pages], optional
  Indices table_rows, table_starts;  // [rows], each optional
  Bound table_bound, page_bound;
  Bound index_bound;  // on what an index holds: a page, or a position with its offset
  FastDiv page_size;
  int k;
  bool sorted;
  bool prefer_last;  // among equal scores
};

void launch(const TopKParams& params, const Stream& stream);

}  // namespace aiter_like
