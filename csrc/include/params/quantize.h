// The ops that quantise in groups: alone, into packed caches, and after DeepSeek-V4's norm and
// RoPE.
#pragma once

#include "params/cache.h"
#include "params/scaling.h"

namespace aiter_like {

constexpr int kQuantizedRun = 16;  // fp8 values that a thread moves at once

// Rows of one-byte values, [pages, page_size, width]. In a preshuffled page, value (r, j) is at
// r / 16 * 16 * width + j / 16 * 256 + r % 16 * 16 + j % 16.
struct QuantizedRows : Strided<2> {
  bool is_preshuffled;

  // `column` is a multiple of kQuantizedRun.
  AL_HOST_DEVICE char* run_at(int page, int row, int column) const {
    if (!is_preshuffled) return at(page, row) + column;
    return at(page, row & -kQuantizedRun) + (column + row % kQuantizedRun) * kQuantizedRun;
  }
};

// Without slots, token t goes to row 0 of page t.
struct GroupQuantParams {
  Strided<1> input;         // [tokens, width], 16-bit
  QuantizedRows quantized;  // fp8 or int8
  Strided<3> scales;        // [pages, page_size, groups], fp32 or e8m0
  Strided<1> tail;          // [tokens, tail_width], optional: stored unquantised, as bf16
  Strided<2> tail_out;      // [pages, page_size, tail_width]
  PagedSlots paged;
  const int32_t* token_limit;  // optional: only *token_limit * limit_factor tokens are written
  int limit_factor;
  ScaleRule rule;
  FastDiv token_runs;  // the quantised part, the tail, then up to a whole group
  int tokens, width, tail_width;
  int log2_group_size;
  int padded_groups;  // one-byte scales are padded with zeros to this many
  bool is_aligned;    // output rows start at multiples of 16 bytes, not only of 4
};

struct GatherQuantizedParams {
  QuantizedRows quantized;
  Strided<3> scales;                    // [pages, page_size, groups], fp32
  Strided<1> quantized_out;             // [tokens, width]
  Strided<1> scales_out;                // [tokens, groups]
  Strided<2> page_table;                // [batch, max_pages]
  Indices indptr;                       // [batch + 1]
  Bound rows, table_width, page_count;  // `indptr` points into `rows`
  FastDiv page_size, token_runs;
  int tokens, batch, groups;
  bool is_aligned;  // as above, for both sides
};

constexpr int kV4HeadDim = 512, kV4RopeDim = 64, kV4NopeDim = kV4HeadDim - kV4RopeDim;

struct NormRopeQuantParams {
  // The queries or the keys. Without slots, token t goes to row 0 of page t.
  struct Side {
    Strided<2> input;     // [tokens, heads, 512]
    const void* weight;   // [512], optional
    Strided<3> out;       // [pages, page_size, heads, 512]: 16-bit, or fp8 values and their scales
    Strided<3> rope_out;  // [pages, page_size, heads, 64], 16-bit; it may be the end of `out`
    FastDiv heads;
    int rows;  // tokens * heads
    int log2_group_size;
  };

  DType dtype;
  Side sides[2];
  PagedSlots paged;
  Indices positions;  // [tokens]
  RotaryTables rope;
  float eps;
};

void launch(const GroupQuantParams& params, const Stream& stream);
void launch(const GatherQuantizedParams& params, const Stream& stream);
void launch(const NormRopeQuantParams& params, const Stream& stream);

}  // namespace aiter_like
