// Multi-head and grouped-query attention, over paged or ragged keys.
//
// A tile's rows are the (query token, head) pairs that read one KV head, so a group's keys are
// loaded once. In decode, a CTA group is neighbouring KV heads, and each member is one or more
// split-KV warps. In prefill, a CTA group is one CTA.
#pragma once

#include "params/masks.h"

// A module serves one dtype, and heads up to one pair of sizes.
#ifndef AL_ELEMENT
#define AL_ELEMENT bf16
#define AL_KEY_DIM 128
#define AL_VALUE_DIM 128
#endif

namespace aiter_like {

constexpr int kDecodeRows = 16, kDecodeKeys = 32, kPrefillRows = 128, kPrefillKeys = 128;

constexpr Features kAnyGqaFormat = kAnyFormat | kE5M2Rows,
                   kAnyGroupScales = kNvfp4Rows | kRowScales;
constexpr Features kAnyGqaOption = kRagged | kWindow | kCustomMask | kAnySoftCap | kBias |
                                   kAnyGqaFormat | kUnrotatedRows | kFp8Queries | kNarrowHeads |
                                   kAnyGroupScales;

// A number, times up to two tensors.
struct HeadScale {
  float constant;
  Strided<2> values[2];  // [batch, kv_heads]; the first is given if the second is

  // The item's `head_set` is its KV head.
  AL_HOST_DEVICE float of(const WorkItem& item) const {
    if (!values[0]) return constant;
    const int request = item.request < 0 ? 0 : item.request;
    const float second = values[1] ? *values[1].at<float>(request, item.head_set) : 1;
    return constant * *values[0].at<float>(request, item.head_set) * second;
  }
};

struct OnTheFlyRope {
  bool is_given;
  double log2_ratio, slowdown;  // pair n turns by slowdown * 2^(n log2_ratio) radians a position
  Indices q_positions, k_offsets;
};

struct AttentionParams : AttentionCore {
  using Element = AL_ELEMENT;  // for device code, which alone knows the module
  static constexpr bool kHasKvHeads = true;

  Strided<2> q;          // [tokens, heads]
  Strided<3> k, v;       // [pages, page_size, kv_heads]; 16-bit, fp8 or e2m1
  int key_dim;           // that of values is `output.width`
  int tiles_per_sm;      // decode: how many tiles a compute unit works on at once
  int* tile_counter;     // prefill: how many work tiles have been handed out dynamically
  bool is_counter_zero;  // else a kernel of its own comes first
  HeadScale score_scale, value_scale;
  Strided<3> k_scales, v_scales;  // optional: of each row's groups
  RunLists lists;
  TreeMask tree;
  Alibi alibi;
  QueryTable bias;
  OnTheFlyRope rope;
};

// What the module was built for.
struct AttentionVariant {
  DType dtype;
  int key_dim, value_dim;
  int prefill_rows;
  int decode_waves;         // resident on one compute unit
  bool has_split_kv_warps;  // several waves can share a decode tile
};

AttentionVariant attention_variant();
void launch(const AttentionParams& params, const Stream& stream);

}  // namespace aiter_like
