// The expert layer's kernels. docs/kernels/experts.md shows how they follow one another.
//
// A pair is one of a token's choices, numbered token by token. Sorting the pairs by expert gives
// each a row, in the activations between the products and in the second product's results.
#pragma once

#include "params/activation.h"

namespace aiter_like {

constexpr int kMaxLocalExperts = 1024;
constexpr int kScaleBlock = 128;  // terms that share a scale, and rows of weights

// Up to kMostTiles tiles of one expert's rows, whose products are done together so that L2 serves
// most of their loads. A list has one entry for each tile, and then entries without rows.
struct alignas(16) RowGroup {
  static constexpr int kMostTiles = 16;

  int expert, first_row, rows, first_tile;
};

struct Choices {
  Strided<2> expert_ids;  // [tokens, top_k]
  FastDiv top_k;
  int pairs, first_expert, experts;  // this rank's
  Indices expert_map;                // optional: from the model's ids to this rank's
  Bound all_experts, own_experts;

  AL_HOST_DEVICE PendingIndex request(int pair) const {
    if (pair >= pairs) return {};
    const auto [token, choice] = top_k.divmod(pair);
    return PendingIndex::load(expert_ids.at(token, choice), expert_ids.dtype);
  }

  // Among this rank's experts, or -1.
  AL_HOST_DEVICE int local_expert(PendingIndex requested) const {
    const int64_t id = requested.value(expert_ids.dtype);
    if (!all_experts.holds_unless_padding(id)) return -1;
    if (expert_map) [[unlikely]] {
      const int64_t expert = expert_map[int(id)];
      return own_experts.holds_unless_padding(expert) ? int(expert) : -1;
    }
    return uint32_t(id - first_expert) < uint32_t(experts) ? int(id) - first_expert : -1;
  }
};

// A stable sort. Other blocks of the same launch quantise x, if `quantized` is given.
struct SortParams : Choices {
  static constexpr int kMostBlocks = 64, kFewPairs = 4096;
  int* row_of_pair;  // -1 for padding and for other ranks' experts
  int* token_of_row;
  RowGroup* groups;
  int* claimed_tiles;  // of the two products, to be cleared
  int* block_counts;   // [kMostBlocks, experts], for more than kFewPairs
  int tiles, log2_tile_rows;

  Strided<1> x;  // [tokens, hidden], 16-bit
  OutputRows quantized;
  int tokens;
  FastDiv row_runs;
};

// out[row] = a[row] b[expert]^T + bias[expert], rounded to `dtype`, and then perhaps gated.
//
// A stage of the main loop holds four slabs of 64 rows of b. As a rule they make 256 columns of the
// result. With sliced-K they are four runs of terms for the same 64, which gives four times the
// tiles when there would be too few to keep memory busy.
struct ProductParams {
  static constexpr int kSlabs = 4, kSlabRows = 64, kTileColumns = kSlabs * kSlabRows;

  Strided<1> a;        // [a_rows, terms], of b's dtype
  Strided<2> a_scale;  // [a_rows, terms / 128], for fp8
  int a_rows;
  const int* gather;   // which row of `a` each row is; null for the same
  Strided<2> b;        // [experts, columns, terms]
  Strided<3> b_scale;  // [experts, columns / 128, terms / 128], for fp8
  Strided<1> bias;     // [experts, columns], of `dtype`; optional
  int experts, columns, row_bytes;
  bool follows_product;  // so b and `groups` were complete before the previous launch began

  Choices being_sorted;  // by the previous launch, if any

  const RowGroup* groups;  // null if all a_rows rows are the first expert's
  int* claimed_tiles;      // starts at 0, for persistent blocks to share tiles out; optional
  int tiles, log2_tile_rows;
  bool is_sliced;
  FastDiv column_tiles;

  DType dtype;
  bool is_gated;  // never with sliced-K
  Gating gating;
  OutputRows out;  // [rows, columns], or half as wide if gated
};

// out[token] = the sum of weights[token, k] * rows[row_of_pair[token, k]], in order of k.
struct WeightedSumParams {
  Strided<1> rows, out;  // 16-bit
  Strided<2> weights;    // fp32 or 16-bit
  const int* row_of_pair;
  int tokens, top_k;
  FastDiv row_runs;
};

// Of the kernel for weights of this dtype. With sliced-K a tile has a quarter as many.
int log2_most_tile_rows(DType weights);

void launch(const SortParams& params, const Stream& stream);
void launch(const ProductParams& params, const Stream& stream);
void launch(const WeightedSumParams& params, const Stream& stream);

}  // namespace aiter_like
