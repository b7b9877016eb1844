// Multi-head latent attention: every head of a query scores one shared key row, latent part then
// rope part, and the value is the start of that same row.
#pragma once

#include "params/attention_core.h"

namespace aiter_like {

constexpr int kMLAMaxLatent = 512, kMLAMaxRope = 64, kMLAMaxValue = 512;
constexpr int kMLALeastGroup = 16;  // of columns that share a scale; larger groups are multiples
constexpr int kMLARunRows = 8;      // see kShortRuns

constexpr int kMostInvariantItems = 1 << 22;  // which leaves bits to number their segments
constexpr int kStagedSegments = 4;            // see kernels/attention/mla/tiles.h

// The features that only MLA has. With kIrregularRows, an input of a dense call is quantised, but
// not as engines and the fused op have it.
constexpr Features kE2M1Rows = 1 << 22, kIrregularRows = 1 << 23;
constexpr Features kAnyMlaRows = kShortRuns | kAnyFormat | kE2M1Rows | kFp8Queries | kIrregularRows;

// What the kernels for any rows can do with scores. A list of slots has no positions.
template <Features kKeySource>
constexpr Features kMlaScoreOptions = kAnySoftCap | (kKeySource == kSlotList ? 0 : kWindow);

// One part of the query or key rows, addressed by (token, head) or by (page, row of the page).
struct RowField {
  Strided<2> data;    // 16-bit, fp8 or fp4
  Strided<3> scales;  // one per group, in fp32, e8m0 or e4m3. One for all has zero strides
  FastDiv group_size;
  int width, row_bytes;
  int scale_skip;  // bytes to add to a scale's place for every four scales before it
  bool has_single_scale;
  int adjacent_scales;  // if all are adjacent e8m0 bytes for 512 columns, aligned to 8 or to all

  // The bits of a scale that are applied before rounding to 16 bits. If that is only the exponent
  // nothing is rounded, and the rest is deferred: it multiplies the fp32 products.
  uint32_t scale_mask = ~0u;

  AL_HOST_DEVICE bool defers_scale() const { return scale_mask != ~0u; }
  AL_HOST_DEVICE bool has_packed_scales() const { return adjacent_scales == 16; }
  AL_HOST_DEVICE bool is_fp4() const { return data.dtype == DType::kE2M1x2; }
  AL_HOST_DEVICE bool is_quantized() const { return is_fp8(data.dtype) || is_fp4(); }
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
  bool defers_scales;  // of any field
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
