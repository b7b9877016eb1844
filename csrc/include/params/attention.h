// Multi-head and grouped-query attention, over paged or ragged keys.
//
// A tile's rows are the (query token, head) pairs that read one KV head, so a group's keys are
// loaded once. Narrow tiles, for decode, take a crew of one or more waves each, and a gang is
// neighbouring KV heads. Wide tiles take a block each, and have no gangs.
#pragma once

#include "params/schedule.h"

// A module serves one dtype and one pair of head sizes.
#ifndef AL_ELEMENT
#define AL_ELEMENT bf16
#define AL_KEY_DIM 128
#define AL_VALUE_DIM 128
#endif

namespace aiter_like {

constexpr int kNarrowRows = 16, kNarrowKeys = 32, kWideRows = 128, kWideKeys = 128;

// Where each request's keys are. Without a table, all lie in one page, cut up by `indptr`.
struct KeyPages {
  Strided<2> table;  // [batch, entries]; if flat, the first stride is zero
  Indices indptr;    // [batch + 1], unless the table has a row for each request
  bool is_ragged;
  int entries;
  FastDiv page_size;
  Bound pages;
  Fault overrun;  // a request has more keys than its pages hold
};

struct HeadScale {
  Strided<1> values;  // [kv_heads], optional
  float constant;
  float nudge;  // stands in for a scale of 0, and is too small to change another

  AL_HOST_DEVICE float of(int kv_head) const {
    return values ? constant * *values.at<float>(kv_head) + nudge : constant;
  }
};

// Each request's [queries, keys], one after another. Packed requests start on a byte.
struct CustomMask {
  const uint8_t* data;
  int64_t entries;
  bool is_given, is_packed;
  bool is_padded;  // it may go on after the last request
  Fault too_short, too_long;
};

struct OnTheFlyRope {
  bool is_given;
  double log2_ratio, slowdown;  // pair n turns by slowdown * 2^(n log2_ratio) radians a position
  Indices q_positions, k_offsets;
};

struct AttentionParams {
  Strided<2> q;     // [tokens, heads]
  Strided<3> k, v;  // [pages, page_size, kv_heads]; 16-bit or e4m3
  FastDiv group;    // query heads to a KV head
  KeyPages key_pages;
  Requests requests;
  Schedule schedule;
  int crews_per_unit;  // for narrow tiles only
  int* tickets;        // how many units have left the queue; for wide tiles only
  AttentionOutput output;
  HeadScale score_scale, value_scale;
  float soft_cap;
  const float* alibi_slopes;
  CustomMask mask;
  OnTheFlyRope rope;
};

// What the module was built for.
struct AttentionVariant {
  DType dtype;
  int key_dim, value_dim;
  int wide_rows;
  int narrow_waves;  // resident on one compute unit
  bool has_crews;    // of more than one wave
};

AttentionVariant attention_variant();
void launch(const AttentionParams& params, const Stream& stream);
void launch_narrow_attention(const AttentionParams& params, const Stream& stream);
void launch_wide_attention(const AttentionParams& params, const Stream& stream);

}  // namespace aiter_like
