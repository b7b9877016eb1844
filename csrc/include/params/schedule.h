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

// A mask's list names runs of this many keys, and has a word of bits for each row and run.
constexpr int kRunKeys = 32;

// As the `next` of a CTA group's first item: the rest come from a tile counter, in order.
constexpr int kDynamic = -2;

// One work tile's rows against a range of its keys. With a list of runs, the range is of the list.
struct alignas(16) WorkItem {
  int key_begin, key_end;
  int first_row;                  // of the work tile, within its request
  int next;                       // this CTA group's next item, or -1
  int request;                    // -1 for query tokens that belong to none
  int first_token, tokens, keys;  // of the whole request
  int partial;                    // where the result goes if the work tile is split; else -1
  int head_set;
  int list;              // where its list of runs starts, in words
  uint32_t digest : 30;  // of its request's `causal` and `bidirectional`
  // Of a segment: its CTA has others before it, or after it.
  uint32_t is_resumed : 1, is_continued : 1;
};

// A work tile whose KV splits, or segments, are consecutive partial results.
struct alignas(16) MergeRange {
  int first_row;  // among all rows of the batch, as BatchRows numbers them
  int rows;
  int first_partial, splits;
};

struct alignas(16) MergeSummary {
  int work_tiles, ranges;
  int most_splits;  // of any range; 0 with segments, which are folded in order
};

struct ScheduleShape {
  int tile_rows, tile_keys;
  int group_ctas, cta_groups;
  bool has_cheap_splits = false;  // tiles are small, and the merge kernel fits beside them
  int partial_rows = tile_rows * group_ctas;  // that a step of `WorkItem::partial` stands for
  int log2_segment = 0;                       // of the shortest segment's keys, if there are any
  int fold_floats = 0;                        // of scratch, for each CTA to fold its segments in
  int staged_rows = 0;                        // further partial rows, which no merge reads

  AL_HOST_DEVICE int work_tile_rows() const { return tile_rows * group_ctas; }
  AL_HOST_DEVICE int blocks() const { return cta_groups * group_ctas; }
  AL_HOST_DEVICE int most_segment_rows() const { return 8 * cta_groups * work_tile_rows(); }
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
  Strided<1> causal{};         // [batch], optional: where it is set, `window_right` is 0
  FastDiv chunk{};             // unless its divisor is 0, a query sees only its own chunk of keys
  Strided<3> bidirectional{};  // [batch, ranges, 2]: a query in one sees ahead to its end
  int ranges = 0;

  AL_HOST_DEVICE bool has_custom_ranges() const { return causal || chunk.divisor || ranges; }
  // For a kernel's own copy, so that the code for them is left out.
  AL_HOST_DEVICE void drop_custom_ranges() { causal = {}, chunk = {}, ranges = 0; }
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

// What the plan needs to know of one work tile's list of runs.
struct alignas(16) ListHeader {
  int request, runs, start;
};

// Each work tile has a slot, which head sets share unless the mask tells them apart.
struct ListHeaders {
  ListHeader* slots;
  int sets;

  // Of a request's first work tile. Slots rise with the request, and some are unused.
  static AL_HOST_DEVICE int first_slot(const Requests& all, const ScheduleShape& shape, int request,
                                       int first_token) {
    if (int64_t{all.most_tokens} * all.heads.divisor <= shape.work_tile_rows()) return request;
    return request + first_token * all.heads.divisor / shape.work_tile_rows();
  }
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
  ListHeaders lists{};          // optional
};

// Spans of time that kernels record when built with AL_PROFILE.
struct Profiler {
  enum Kind { kLoad, kCompute, kMerge };
  int64_t* records;  // [1 + capacity][4]: a count, then (kind, block, begin ns, end ns) each
  int capacity;
};

// One for each head, in fp32, bf16 or fp16.
struct Sinks {
  const char* data;
  DType dtype;

  AL_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  AL_HOST_DEVICE Sinks from(int head) const {
    return {data ? data + (head << (dtype == DType::kF32 ? 2 : 1)) : nullptr, dtype};
  }
};

struct AttentionOutput {
  Strided<2> out;      // [tokens, heads, width], 16-bit or fp8
  Strided<2> lse;      // [tokens, heads], optional
  Sinks sinks;         // optional
  bf16* partial_out;   // [partials, partial_rows, width], normalised, in `partial_dtype`
  float* partial_lse;  // [partials, partial_rows]
  BatchRows heads;
  int width;
  DType partial_dtype;
  float out_factor;                          // fp8 output is multiplied by this,
  const float* out_scale;                    // and divided by this if it is given
  float* fold_state;                         // [blocks, fold_floats]
  Sinks fold_sinks;                          // in place of `sinks`, where there are segments
  float empty_lse = -__builtin_huge_valf();  // of a row that sees no key
};

// Scales that the caller gave as tensors. The merge kernel checks them while attention runs.
struct ScaleTensors {
  struct Scale {
    Strided<2> values;  // fp32
    FastDiv columns;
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
