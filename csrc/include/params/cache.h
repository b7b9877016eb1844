// The MLA cache: the fused write, and the gather that reads it back.
#pragma once

#include "params/common.h"
#include "params/rotary.h"
#include "params/scaling.h"

namespace aiter_like {

constexpr int kMaxLatentDim = 1024;
constexpr int kScaleBytesMultiple = 8;  // a row's e8m0 scales are padded with zeros to this

// The slots of a paged cache: slot s is row s % page_size of page s / page_size.
struct PagedSlots {
  Indices slots;  // [tokens]; a negative slot is padding
  Bound capacity;
  FastDiv page_size;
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
  Strided<2> q_out;       // [tokens, heads, latent_dim + rope.dim]
  Strided<3> kv_cache;    // [pages, page_size, kv_heads, latent_dim + rope.dim]
  Strided<3> k_pe_cache;  // [pages, page_size, kv_heads, rope.dim], optional
  PagedSlots paged;
  Indices positions;  // [tokens]
  RotaryTables rope;
  StaticScale q_scale;  // divides an fp8 q_out that has no group scales
  float eps;
  int latent_dim;
  int log2_group_size;
  int latent_column, spare_column;  // where the two parts of an output row start
};

struct GatherMLACacheParams {
  Strided<3> latent;  // [pages, page_size, kv_heads, latent_dim], 16-bit or fp8
  Strided<4> scales;  // [pages, page_size, kv_heads, groups], fp32 or e8m0; with fp8 only
  Strided<3> pe;      // [pages, page_size, kv_heads, rope_dim], 16-bit, optional
  Strided<2> out;     // [tokens, kv_heads, latent_dim + rope_dim], 16-bit
  PagedSlots paged;
  FastDiv heads, group_size;
  int rows;  // tokens * kv_heads
  int latent_dim, rope_dim;
};

void launch(const FusedMLACacheParams& params, const Stream& stream);
void launch(const GatherMLACacheParams& params, const Stream& stream);

}  // namespace aiter_like
