// The MLA cache: the fused write, and the gather that reads it back.
#pragma once

#include "params/common.h"
#include "params/scaling.h"

namespace aiter_like {

constexpr int kMaxLatentDim = 1024;
constexpr int kScaleBytesMultiple = 8;  // a row's e8m0 scales are padded with zeros to this

// Of a row of MXFP4: two values a byte, and a scale for each 32.
constexpr int64_t mxfp4_bytes(int64_t width) { return width / 2 + width / 32; }

// Rotary position embedding from tables, as every op that applies it receives it.
struct RotaryTables {
  Strided<1> cos, sin;  // [max_positions, dim / 2], in the input's dtype or fp32
  Bound positions;      // max_positions
  int dim;              // channels that rotate
  bool is_neox;         // pairs are (i, i + dim / 2), else (2i, 2i + 1)
};

// The slots of a paged cache: slot s is row s % page_size of page s / page_size.
struct PagedSlots {
  Indices slots;  // [tokens]; a negative slot is padding
  Bound capacity;
  FastDiv page_size;
};

// The rows of whole requests, one request after another, in a paged cache.
struct RequestRows {
  Strided<2> page_table;                // [batch, max_pages]
  Indices indptr;                       // [batch + 1]
  Indices starts;                       // [batch], optional: the position of a request's first row
  Bound rows, table_width, page_count;  // `indptr` points into `rows`
  FastDiv page_size;
  int batch;
};

// [pages, page_size, heads, groups / 4, 4], so that a format may transpose the last two axes.
struct GroupScales : Strided<3> {
  uint32_t second, fifth;  // bytes from a row's first scale; all of a row's lie within 2^32

  AL_HOST_DEVICE char* of(int page, int row, int head, int group) const {
    return at(page, row, head) + ((group >> 2) * fifth + (group & 3) * second);
  }
};

struct FusedMLACacheParams {
  // The queries or the keys.
  struct Side {
    Strided<2> nope;     // [tokens, heads, latent_dim]
    Strided<2> pe;       // [tokens, heads, rope.dim]
    const void* weight;  // [latent_dim]; null leaves the queries without a norm
    FastDiv heads;
    int rows;  // tokens * heads
  };

  DType dtype;
  Side q, k;
  Strided<2> q_out;       // [tokens, heads, latent_dim + rope.dim], or a row of MXFP4
  Strided<3> kv_cache;    // [pages, page_size, kv_heads, the same]
  Strided<3> k_pe_cache;  // [pages, page_size, kv_heads, rope.dim], optional
  PagedSlots paged;
  Indices positions;  // [tokens]
  RotaryTables rope;
  StaticScale q_scale;  // divides an fp8 q_out that has no group scales
  float eps;
  int latent_dim;
  int log2_group_size;
  int latent_column, spare_column;  // where the two parts of an output row start
  bool q_has_spare;                 // for the rotated q_pe, which otherwise stays in place
};

struct GatherCacheParams {
  struct Field {
    Strided<3> values;   // [pages, page_size, kv_heads, width]: 16-bit, fp8, int8 or e2m1
    GroupScales scales;  // optional: fp32, e8m0 or e4m3
    FastDiv group_size;
    int width, out_column;
    bool is_aligned;  // to 8 values, and not only to 4 bytes
  };

  Field fields[2];       // the latent part or a head, and any rotary key
  StaticScale scale;     // multiplies what is not 16-bit
  Strided<2> out;        // [tokens, kv_heads, both widths], 16-bit
  PagedSlots paged;      // either this,
  RequestRows requests;  // or this
  FastDiv heads;
  int rows;  // tokens * kv_heads
};

void launch(const FusedMLACacheParams& params, const Stream& stream);
void launch(const GatherCacheParams& params, const Stream& stream);

}  // namespace aiter_like
