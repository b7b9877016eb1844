// The ops that quantise in groups: alone, into packed caches, and after DeepSeek-V4's norm and
// RoPE.
#pragma once

#include "params/parts.h"

namespace aiter_like {

constexpr int kQuantizedRun = 16;  // values that a thread moves at once
constexpr int kMaxGroupSize = 512;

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

// Where the runs of quantised rows go. A page is cut into tiles of rows, so that its rows or its
// channels may be interleaved.
struct QuantizedRuns : Strided<5> {  // [pages, tiles, tile_rows, heads, runs]
  FastDiv tile_rows;
  int64_t value_stride;  // in bytes, within a run; 0 if its values are adjacent
  bool is_aligned;       // to 16 bytes, not only to 4; with the tail's rows

  AL_HOST_DEVICE char* of(int page, int row, int head, int run) const {
    const auto [tile, in_tile] = tile_rows.divmod(row);
    return at(page, tile, in_tile, head, run);
  }
};

struct GroupQuantParams {
  // All the input, or keys or values.
  struct Side {
    Strided<2> input;          // [tokens, heads, width], 16-bit
    QuantizedRuns quantized;   // fp8, int8 or e2m1
    GroupScales scales;        // fp32, e8m0, or for e2m1 also e4m3
    StaticScale tensor_scale;  // NVFP4's, which is this times `fixed_scale`
    float fixed_scale = 1;
    int width, log2_group_size;
  };

  Side sides[2];               // the second is optional
  Strided<1> tail;             // [tokens, tail_width], optional: stored with no scale
  Strided<2> tail_out;         // [pages, page_size, tail_width], bf16, or beside e2m1 e4m3
  Placement placement;         // without a cache, token t goes to row 0 of page t
  const int32_t* token_limit;  // optional: only *token_limit * limit_factor tokens are written
  int limit_factor;
  ScaleRule rule;
  FastDiv heads;     // several only for keys and values, which have no tail and no limit
  FastDiv row_runs;  // the quantised part, the tail, then up to a whole group
  int tokens, tail_width;
  int padded_groups;  // one-byte scales are padded with zeros to this many
};

struct GatherQuantizedParams {
  QuantizedRows quantized;
  Strided<3> scales;         // [pages, page_size, groups], fp32
  Strided<1> quantized_out;  // [tokens, width]
  Strided<1> scales_out;     // [tokens, groups]
  RequestRows requests;
  FastDiv token_runs;
  int tokens, groups;
  bool is_aligned;  // the rows of both sides start at multiples of 16 bytes, not only of 4
};

constexpr int kV4HeadDim = 512, kV4RopeDim = 64;

struct NormRopeQuantParams {
  // The queries or the keys. Without slots, token t goes to row 0 of page t.
  struct Side {
    Strided<2> input;     // [tokens, heads, head_dim]
    const void* weight;   // [head_dim], optional
    Strided<3> out;       // [pages, page_size, heads, head_dim]: 16-bit, or fp8 and scales
    Strided<3> rope_out;  // [pages, page_size, heads, rope.dim], 16-bit; it may end `out`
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
  int head_dim;  // at most kV4HeadDim
};

void launch(const GroupQuantParams& params, const Stream& stream);
void launch(const GatherQuantizedParams& params, const Stream& stream);
void launch(const NormRopeQuantParams& params, const Stream& stream);

}  // namespace aiter_like
