// The host's part in scheduling attention: checking the batch, and laying out scratch memory.
#pragma once

#include <algorithm>
#include <utility>

#include "host/call.h"
#include "params/attention_core.h"

namespace aiter_like {

inline Requests checked_requests(const Call& call, const TensorView& kv_lens,
                                 const OptionalTensor& qo_indptr, Dim tokens, int64_t heads,
                                 bool causal) {
  check(kv_lens).shape({qo_indptr ? any("batch") : tokens}).dtype(kIndexTypes);
  const int batch = call.count("the batch", kv_lens.size(0));
  if (qo_indptr) check(*qo_indptr).shape({Dim("batch+1", batch + 1)}).dtype(kIndexTypes);
  call.count("tokens * heads", tokens * heads);
  return {
      .kv_lens = indices(kv_lens),
      .qo_indptr = indices(qo_indptr),
      .batch = batch,
      .tokens = int(tokens),
      .heads = FastDiv::by(heads),
      .window_right = causal ? 0 : -1,
      .bad_length = call.fault(kv_lens, "holds a length outside [0, 2^24]; it was taken as 0"),
      .bad_indptr =
          qo_indptr ? call.fault(*qo_indptr, "decreases or runs past the queries") : Fault{},
  };
}

inline void set_window(const Call& call, Requests& all, int64_t left, int64_t right) {
  call.require(left >= -1, "window_left must be at least -1, got ", left);
  call.require(right >= -1, "window_right must be at least -1, got ", right);
  call.require(right <= 0 || all.window_right < 0, "window_right=", right, " needs causal=False");
  all.window_left = left < kMaxKeys ? left : -1;
  if (all.window_right < 0 && right < all.tokens) all.window_right = right;
}

// How many tiles of rows most requests have, as far as the host can tell, sets the CTA group's
// size.
inline ScheduleShape schedule_shape(const Requests& requests, int tile_rows, int tile_keys,
                                    int blocks) {
  const bool looks_even = requests.batch > 0 && requests.tokens % requests.batch == 0;
  const int tokens =
      std::min(looks_even ? requests.tokens / requests.batch : 1, requests.most_tokens);
  const int tiles = std::max(ceil_div(tokens * requests.heads.divisor, tile_rows), 1);
  const int size = std::min(tiles <= 8 ? tiles : tiles % 4 && tiles % 3 == 0 ? 3 : 4, blocks);
  return {tile_rows, tile_keys, size, std::min(blocks / size, kMaxCtaGroups)};
}

// Hands out consecutive pieces of memory.
class BumpAllocator {
 public:
  // Returns `allocate(memory)`, which is first run without memory to learn how much it takes. That
  // comes from `given`, a tensor that Python sized (plan_attention), or else is scratch.
  template <class Allocate>
  static auto lay_out(const Call& call, const OptionalTensor& given, Allocate allocate) {
    BumpAllocator memory;
    allocate(memory);
    const Dim bytes("bytes", std::exchange(memory.used_, 0));
    if (given) {
      check(*given).shape({any("bytes")}).dtype({DType::kU8}).dense_rows(16).at_least(0, bytes);
    }
    memory.memory_ = given ? given->data : call.scratch(bytes);
    return allocate(memory);
  }

  template <class T>
  T* take(int64_t count) {
    const int64_t offset = std::exchange(used_, used_ + round_up(count * sizeof(T), 16));
    return memory_ ? reinterpret_cast<T*>(memory_ + offset) : nullptr;
  }

 private:
  char* memory_ = nullptr;
  int64_t used_ = 0;
};

// For a batch-invariant schedule whose kernel holds `columns` of each row's result.
inline void allow_segments(ScheduleShape& shape, int log2_keys, int columns) {
  shape.log2_segment = log2_keys, shape.partial_rows = 1;
  shape.fold_floats = shape.tile_rows * round_up(columns, 128) * 5 / 4;
}

inline PlanParams allocate_plan(BumpAllocator& memory, const Requests& requests,
                                const ScheduleShape& shape, bool batch_invariant) {
  const int heads = requests.heads.divisor;
  const bool fit_one_work_tile = int64_t{requests.most_tokens} * heads <= shape.work_tile_rows();
  const int further_work_tiles =
      fit_one_work_tile ? 0 : requests.tokens * heads / shape.work_tile_rows();
  const int max_work_tiles = requests.head_sets * (requests.batch + 2 + further_work_tiles);
  return {
      .requests = requests,
      .schedule = {shape, memory.take<WorkItem>(shape.cta_groups + max_work_tiles),
                   memory.take<MergeSummary>(1), memory.take<MergeRange>(shape.cta_groups)},
      .first_work_tile = memory.take<int64_t>(requests.batch + 2),
      .work_tile_start = memory.take<int64_t>(max_work_tiles + 1),
      .max_work_tiles = max_work_tiles,
      .may_split = !batch_invariant,
  };
}

// Between them they cover every request once.
struct Plans {
  PlanParams each[2];
  int count = 1;

  // A request's kernel follows from its own number of tokens.
  static Plans by_request(const Requests& requests, int few_tokens, auto plan_few, auto plan_many) {
    Requests few = requests, many = requests;
    few.most_tokens = few_tokens, many.fewest_tokens = few_tokens + 1;
    if (!requests.qo_indptr) return {{plan_few(few)}};
    return {{plan_few(few), plan_many(many)}, 2};
  }

  const PlanParams* begin() const { return each; }
  const PlanParams* end() const { return each + count; }
};

inline Sinks checked_sinks(const OptionalTensor& sinks, Dim heads) {
  if (!sinks) return {};
  check(*sinks).shape({heads}).dtype({DType::kF32, DType::kBF16, DType::kF16}).contiguous();
  return {sinks->data, sinks->dtype};
}

inline AttentionOutput checked_output(const TensorView& out, const OptionalTensor& lse,
                                      const OptionalTensor& sinks, Dim tokens, Dim heads,
                                      Dim width) {
  check(out).shape({tokens, heads, width}).dense_rows(8).writable();
  if (lse) check(*lse).shape({tokens, heads}).dtype({DType::kF32}).writable();
  return {.out = strided<2>(out),
          .lse = strided<2>(lse),
          .sinks = checked_sinks(sinks, heads),
          .heads = {FastDiv::by(heads)},
          .width = int(width),
          .partial_dtype = out.dtype};
}

// `output`, with memory for one schedule's partial results.
inline AttentionOutput with_partials(BumpAllocator& memory, AttentionOutput output,
                                     const PlanParams& plan) {
  const ScheduleShape& shape = plan.schedule.shape;
  const int split_ends = plan.may_split ? 2 * shape.cta_groups : 0;  // a CTA group has two
  const int64_t rows = shape.staged_rows + (shape.log2_segment ? shape.most_segment_rows()
                                                               : split_ends * shape.partial_rows);
  output.partial_out = memory.take<bf16>(rows * output.width);
  output.partial_lse = memory.take<float>(rows);
  output.fold_state = memory.take<float>(int64_t{shape.blocks()} * shape.fold_floats);
  if (shape.log2_segment) std::swap(output.sinks, output.fold_sinks);
  return output;
}

inline Profiler checked_profiler(const OptionalTensor& records) {
  if (!records) return {};
  check(*records).shape({any("records"), 4}).dtype({DType::kI64}).contiguous().at_least(0, 1);
  return {records->as<int64_t>(), int(records->size(0) - 1)};
}

// `cache` is [pages, page_size, ...]. With `kv_indptr` the table is flat.
inline PageTable checked_page_table(const Call& call, const TensorView& page_table,
                                    const OptionalTensor& kv_indptr, const TensorView& kv_lens,
                                    const TensorView& cache) {
  const Dim batch("batch", kv_lens.size(0));
  if (kv_indptr) {
    check(page_table).shape({any("entries")});
    check(*kv_indptr).shape({Dim("batch+1", batch + 1)}).dtype(kIndexTypes);
  } else {
    check(page_table).shape({batch, any("max_pages")});
  }
  check(page_table).dtype(kIndexTypes);
  check(cache).at_least(1, Dim("page_size", 1));
  return {
      .table = strided<2>(kv_indptr ? page_table.unsqueeze(0) : page_table),
      .indptr = indices(kv_indptr),
      .entries = call.count("the page table's length", page_table.size(-1)),
      .page_size = FastDiv::by(call.count("page_size", cache.size(1))),
      .pages = call.bound(page_table, call.count("pages", cache.size(0)),
                          "holds a page past the cache; its keys were skipped"),
      .overrun = call.fault(kv_lens,
                            "holds a length that exceeds the request's pages in page_table; the "
                            "rest was skipped"),
  };
}

// A tensor's last two axes. Those that it lacks, or that have one entry, repeat.
inline Strided<2> broadcast_matrix(const TensorView& t) {
  const auto stride = [&](int axis) {
    return t.rank >= -axis && t.size(axis) > 1 ? t.stride(axis) * t.item_bytes : 0;
  };
  return {t.data, {stride(-2), stride(-1)}, t.dtype};
}

// For the merge kernel to check. Each of these is absent, or holds one value, a vector or a matrix.
// Those with more axes than `most_axes` are left out.
inline ScaleTensors scale_tensors(const Call& call,
                                  std::initializer_list<const OptionalTensor*> tensors,
                                  int most_axes = TensorView::kMaxRank) {
  ScaleTensors all{};
  for (const OptionalTensor* tensor : tensors) {
    if (!*tensor || (*tensor)->rank > most_axes) continue;
    const TensorView& t = **tensor;
    all.each[all.count++] = {broadcast_matrix(t), FastDiv::by(t.rank ? t.size(-1) : 1),
                             int(t.numel()),
                             call.fault(t, "is not positive and finite, so the output is wrong")};
  }
  return all;
}

// The three launches of attention. A `plan` stands in for the first.
template <class Params>
void plan_attend_and_merge(const Call& call, const PlanParams& planning, const OptionalTensor& plan,
                           const Params& p, const ScaleTensors& scales, Profiler profiler = {},
                           int* next_tile_counter = nullptr) {
  if (!plan) launch(planning, call.stream());
  launch(p, call.stream());
  const Fault stale = plan ? call.fault(*plan, "was made for other lengths or qo_indptr") : Fault{};
  launch(MergeSplitsParams{p.requests, stale, p.schedule, p.output, profiler, scales,
                           next_tile_counter},
         call.stream());
}

}  // namespace aiter_like
