// Multi-head latent attention: every head of a query scores one shared key row, latent part then
// rope part, and the value is the start of that same row.
#pragma once

#include "params/attention_core.h"

namespace aiter_like {

constexpr int kMLAMaxLatent = 512, kMLAMaxRope = 64, kMLAMaxValue = 512;
constexpr int kMLALeastGroup = 32;  // of columns that share a scale; larger groups are multiples
constexpr int kMLARunRows = 8;      // see kShortRuns

// One part of the query or key rows, addressed by (token, head) or by (page, row of the page).
struct RowField {
  Strided<2> data;    // 16-bit or fp8
  Strided<3> scales;  // of fp8, one per group, in fp32 or e8m0. One for all has zero strides
  FastDiv group_size;
  int width;
};

struct RowSource {
  RowField latent, rope;
};

template <int kCaches>
struct MLACore : AttentionCore {
  static constexpr bool kHasKvHeads = false;
  enum Source { kQueries, kCache, kExtraCache };

  DType dtype;  // of the matrix products' operands
  RowSource sources[1 + kCaches];
  float sm_scale;
  Profiler profiler;

  AL_HOST_DEVICE int row_width() const { return sources[0].latent.width + sources[0].rope.width; }
};

using MLAParams = MLACore<1>;

// The tile of a kernel that the vendor's tree offers.
struct MLATile {
  int rows, keys;
  int blocks_per_unit;  // resident on one compute unit
  bool has_cheap_splits = rows <= 16;
};

constexpr int kMLAMostTileKeys = 64;  // every kernel's number of keys divides this

constexpr int tile_rows(Features features) {
  return features & kM16 ? 16 : features & kM32 ? 32 : 64;
}
constexpr Features tile_feature(int rows) { return rows == 16 ? kM16 : rows == 32 ? kM32 : kM64; }

MLATile mla_tile(int64_t rows);  // of the kernel that best serves so many rows for a request
void launch(const MLAParams& params, const Stream& stream);

}  // namespace aiter_like
