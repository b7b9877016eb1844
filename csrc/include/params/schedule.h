// How attention work is dealt out to persistent blocks, and how split results come together.
//
// A request's rows are its (query token, head) pairs, heads fastest. A block works on `tile_rows`
// of them; a gang of blocks takes neighbouring tiles (a unit) through the same keys at the same
// time, so that all but one find those keys in L2.
//
// Heads that read different keys may be cut into equal sets. Each set then has rows of its own.
#pragma once

#include "params/common.h"

namespace aiter_like {

constexpr int kMaxKeys = 1 << 24;  // in one request
constexpr int kMaxGangs = 1023;

// Where a result may not depend on the rest of the batch, a request with one query is cut by its
// own length alone, into at most kMaxFixedParts equal parts. These have up to kFixedPartKeys if
// they can, and there are at least two if the request has more than the shape's `uncut_keys`.
constexpr int kMaxFixedParts = 8, kFixedPartKeys = 4096;

// As a gang's first item's `next`: gangs take the remaining units in order, as each comes free.
constexpr int kFromQueue = -2;

// One unit's rows against a range of its keys.
struct alignas(16) WorkItem {
  int key_begin, key_end;
  int first_row;                  // of the unit, within its request
  int next;                       // this gang's next item, or -1
  int request;                    // -1 for query tokens that belong to none
  int first_token, tokens, keys;  // of the whole request
  int partial;                    // where the result goes if the unit is split; else -1
  int head_set;
};

// A split unit, whose parts are consecutive partial results.
struct alignas(16) MergeRange {
  int first_row;  // among all rows of the batch, as BatchRows numbers them
  int rows;
  int first_partial, parts;
};

struct alignas(16) MergeSummary {
  int units, ranges;
  int most_parts;  // of any range; 0 where that may not affect the order of merging
};

struct ScheduleShape {
  int tile_rows, tile_keys;
  int gang_size, gangs;
  bool is_narrow = false;  // parts cost little, and the merge can wait
  int fixed_parts = 1;     // the most, in a batch-invariant schedule
  int uncut_keys = kFixedPartKeys;
  int part_rows = tile_rows * gang_size;  // from one partial result to the next

  AL_HOST_DEVICE int unit_rows() const { return tile_rows * gang_size; }
  AL_HOST_DEVICE int blocks() const { return gangs * gang_size; }
};

// The requests of a batch.
struct Requests {
  Indices kv_lens;    // [batch], optional: a request has these keys and `fixed_keys`
  Indices qo_indptr;  // [batch + 1]; if absent, each request has one query token
  int batch, tokens;
  int fixed_keys;
  FastDiv heads;
  bool causal;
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
  WorkItem* items;  // item g is the first of gang g
  MergeSummary* summary;
  MergeRange* merges;
};

struct PlanParams {
  Requests requests;
  Schedule schedule;
  int64_t* first_unit;  // [batch + 2], scratch
  int64_t* unit_start;  // [max_units + 1], scratch
  int max_units;
  bool may_split;
  bool may_queue = false;  // the kernel understands kFromQueue
  bool may_idle = false;   // half of the gangs read memory nearly as fast as all of them
};

// Spans of time that kernels record when built with AL_PROFILE.
struct Profiler {
  enum Kind { kLoad, kCompute, kMerge };
  int64_t* records;  // [1 + capacity][4]: a count, then (kind, block, begin ns, end ns) each
  int capacity;
};

struct AttentionOutput {
  Strided<2> out;      // [tokens, heads, width], 16-bit
  Strided<2> lse;      // [tokens, heads], optional
  const float* sinks;  // [heads], optional
  bf16* partial_out;   // [partials, part_rows, width], normalised; its true dtype is that of `out`
  float* partial_lse;  // [partials, part_rows]
  BatchRows heads;
  int width;
};

struct MergeSplitsParams {
  Requests requests;
  Fault stale_plan;  // set if the schedule was made by an earlier call
  Schedule schedule;
  AttentionOutput output;
  Profiler profiler;
};

void launch(const PlanParams& params, const Stream& stream);
void launch(const MergeSplitsParams& params, const Stream& stream);

}  // namespace aiter_like
