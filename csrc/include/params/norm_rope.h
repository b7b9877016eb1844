// RMSNorm of each head, RoPE and a cache write, each of them optional, for up to three inputs.
#pragma once

#include "params/cache.h"

namespace aiter_like {

constexpr int kMaxNormRopeWidth = 512;

struct NormRopeParams {
  static constexpr int kMaxParts = 3, kAxes = 3;

  struct Part {
    Strided<2> input;    // [tokens, heads, width], 16-bit
    Strided<2> out;      // the same, optional; it may be `input`
    Strided<3> stored;   // optional, also fp8: [pages, page_size, heads, width] or [tokens, 1, ...]
    const void* weight;  // [width], optional
    DType weight_dtype;  // the input's or fp32
    bool has_norm, rotates, is_paged;
    StaticScale scale;    // for fp8
    FastDiv scale_heads;  // that share one
    int heads, width;
  };

  Part parts[kMaxParts];  // unused ones have no heads
  PagedSlots paged;
  int tokens, slots;  // tokens past the slots are not cached
  float eps;
  RotaryTables rope;

  // In M-RoPE, each pair turns by its token's position in time, height or width. The three take
  // `sections` of the pairs, one after another or in turn.
  Strided<2> positions;  // [axes, tokens]
  int axes, sections[kAxes];
  bool sections_interleave;
};

void launch(const NormRopeParams& params, const Stream& stream);

}  // namespace aiter_like
