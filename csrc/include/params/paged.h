// The cache writers that only copy or cast, and the index helper that feeds them.
#pragma once

#include "params/parts.h"

namespace aiter_like {

// Caches in which a token's channels lie apart. Channel j of a row goes to
//   key_cache   [page, head, j / x, row, j % x]
//   value_cache [page, head, row / y, j, row % y]      (y is the page size, or x)
struct TransposedCacheParams {
  Strided<2> key, value;  // [tokens, heads, head_dim], 16-bit
  Strided<4> key_cache;   // 16-bit or fp8
  Strided<5> value_cache;
  StaticScale key_scale, value_scale;
  PagedSlots paged;
  FastDiv head_dim, x, y;
  int tokens, heads;
  bool has_aligned_runs;  // in value_cache, rows [8n, 8n + 8) of a channel take one access
};

struct TokenPositionsParams {
  Indices indptr, lengths;              // [batch + 1], [batch]
  Strided<1> batch_indices, positions;  // [tokens], int32
  int batch, tokens;
  Bound rows;  // what `indptr` points into
  Fault bad_length;
};

void launch(const PartsParams& params, const Stream& stream);
void launch(const TransposedCacheParams& params, const Stream& stream);
void launch(const TokenPositionsParams& params, const Stream& stream);

}  // namespace aiter_like
