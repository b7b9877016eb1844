// How attention work is dealt out to persistent CTAs, and how split results come together.
//
// A request's rows are its (query token, head) pairs, heads fastest. A CTA works on `tile_rows` of
// them. The CTAs of a group take neighbouring tiles, together one work tile, through the same keys
// at the same time, so that all but one find those keys in L2.
//
// Heads that read different keys may be cut into equal sets. Each set then has rows of its own.
#pragma once

#include "params/common.h"

namespace aiter_like {

constexpr int kMaxKeys = 1 << 24;  // in one request
constexpr int kMaxCtaGroups = 1023;

// Where a result may not depend on the rest of the batch, a request with one query is split by its
// own length alone, into at most kMaxFixedSplits equal KV splits. These have up to kFixedSplitKeys
// if they can, and there are at least two if the request has more than the shape's `unsplit_keys`.
constexpr int kMaxFixedSplits = 8, kFixedSplitKeys = 4096;

// As the `next` of a CTA group's first item: the rest come from a tile counter, in order.
constexpr int kDynamic = -2;

// One work tile's rows against a range of its keys.
struct alignas(16) WorkItem {
  int key_begin, key_end;
  int first_row;                  // of the work tile, within its request
  int next;                       // this CTA group's next item, or -1
  int request;                    // -1 for query tokens that belong to none
  int first_token, tokens, keys;  // of the whole request
  int partial;                    // where the result goes if the work tile is split; else -1
  int head_set;
};

// A work tile whose KV splits are consecutive partial results.
struct alignas(16) MergeRange {
  int first_row;  // among all rows of the batch, as BatchRows numbers them
  int rows;
  int first_partial, splits;
};

struct alignas(16) MergeSummary {
  int work_tiles, ranges;
  int most_splits;  // of any range; 0 where that may not affect the order of merging
};

struct ScheduleShape {
  int tile_rows, tile_keys;
  int group_ctas, cta_groups;
  bool has_cheap_splits = false;  // tiles are small, and the merge kernel fits beside them
  int fixed_splits = 1;           // the most, in a batch-invariant schedule
  int unsplit_keys = kFixedSplitKeys;
  int partial_rows = tile_rows * group_ctas;  // from one partial result to the next

  AL_HOST_DEVICE int work_tile_rows() const { return tile_rows * group_ctas; }
  AL_HOST_DEVICE int blocks() const { return cta_groups * group_ctas; }
};

// The requests of a batch.
struct Requests {
  Indices kv_lens;    // [batch], optional: a request has these keys and `fixed_keys`
  Indices qo_indptr;  // [batch + 1]; if absent, each request has one query token
  int batch, tokens;
  int fixed_keys;
  FastDiv heads;
  int window_right = -1;  // unless negative, a query sees no key further ahead: 0 if causal
  Fault bad_length, bad_indptr;
  int head_sets = 1;     // `heads` counts those of one set
  int window_left = -1;  // unless negative, a query sees no key further back than this
  Indices key_indptr{};  // [batch + 1], in place of `kv_lens`: it cuts up `fixed_keys` keys
  int fewest_tokens = 0, most_tokens = INT32_MAX;  // other requests are left to another schedule

  AL_HOST_DEVICE int sets_in_batch() const { return batch * head_sets; }
};

// Numbers all rows of a batch, one set of heads after another. As a FastDiv it is a set's heads.
struct BatchRows : FastDiv {
  FastDiv set_rows = FastDiv::by(INT32_MAX);

  // A row's token, and its head among those of all sets.
  AL_HOST_DEVICE Result divmod(int row) const {
    const auto [set, row_in_set] = set_rows.divmod(row);
    const auto [token, head] = FastDiv::divmod(row_in_set);
    return {token, set * divisor + head};
  }
};

struct Schedule {
  ScheduleShape shape;
  WorkItem* items;  // item g is the first of CTA group g
  MergeSummary* summary;
  MergeRange* merges;
};

struct PlanParams {
  Requests requests;
  Schedule schedule;
  int64_t* first_work_tile;  // [batch + 2], scratch
  int64_t* work_tile_start;  // [max_work_tiles + 1], scratch
  int max_work_tiles;
  bool may_split;
  bool may_be_dynamic = false;  // the kernel understands kDynamic
  bool may_idle = false;        // half of the CTA groups read memory nearly as fast as all of them
};

// Spans of time that kernels record when built with AL_PROFILE.
struct Profiler {
  enum Kind { kLoad, kCompute, kMerge };
  int64_t* records;  // [1 + capacity][4]: a count, then (kind, block, begin ns, end ns) each
  int capacity;
};

struct AttentionOutput {
  Strided<2> out;      // [tokens, heads, width], 16-bit or e4m3
  Strided<2> lse;      // [tokens, heads], optional
  const float* sinks;  // [heads], optional
  bf16* partial_out;   // [partials, partial_rows, width], normalised, in `partial_dtype`
  float* partial_lse;  // [partials, partial_rows]
  BatchRows heads;
  int width;
  DType partial_dtype;
  float out_factor;        // e4m3 output is multiplied by this,
  const float* out_scale;  // and divided by this if it is given
};

// Scales that the caller gave as tensors. The merge kernel checks them while attention runs.
struct ScaleTensors {
  struct Scale {
    Strided<1> values;  // fp32
    int count;
    Fault is_bad;
  };

  Scale each[5];
  int count;
};

struct MergeSplitsParams {
  Requests requests;
  Fault stale_plan;  // set if the schedule was made by an earlier call
  Schedule schedule;
  AttentionOutput output;
  Profiler profiler;
  ScaleTensors scales;
  int* next_tile_counter;  // optional: is zeroed for the attention kernel that follows
};

void launch(const PlanParams& params, const Stream& stream);
void launch(const MergeSplitsParams& params, const Stream& stream);

}  // namespace aiter_like
