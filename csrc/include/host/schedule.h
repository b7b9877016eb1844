// The host's part in scheduling attention: checking the batch, and laying out scratch memory.
#pragma once

#include <algorithm>
#include <utility>

#include "host/call.h"
#include "params/schedule.h"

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
      .causal = causal,
      .bad_length = call.fault(kv_lens, "holds a length outside [0, 2^24]; it was taken as 0"),
      .bad_indptr =
          qo_indptr ? call.fault(*qo_indptr, "decreases or runs past the queries") : Fault{},
  };
}

// How many tiles of rows most requests have, as far as the host can tell, sets the gang's size.
inline ScheduleShape schedule_shape(const Requests& requests, int tile_rows, int tile_keys,
                                    int blocks) {
  const bool looks_even = requests.batch > 0 && requests.tokens % requests.batch == 0;
  const int tokens =
      std::min(looks_even ? requests.tokens / requests.batch : 1, requests.most_tokens);
  const int tiles = std::max(ceil_div(tokens * requests.heads.divisor, tile_rows), 1);
  const int size = std::min(tiles <= 8 ? tiles : tiles % 4 && tiles % 3 == 0 ? 3 : 4, blocks);
  return {tile_rows, tile_keys, size, std::min(blocks / size, kMaxGangs)};
}

// Hands out consecutive pieces of memory.
class Carver {
 public:
  // Returns `lay_out(carver)`, which is first run without memory to learn how much it takes. That
  // comes from `given`, a tensor that Python sized (ops/plan.py), or else is scratch.
  template <class LayOut>
  static auto carve(const Call& call, const OptionalTensor& given, LayOut lay_out) {
    Carver carver;
    lay_out(carver);
    const Dim bytes("bytes", std::exchange(carver.used_, 0));
    if (given) {
      check(*given).shape({any("bytes")}).dtype({DType::kU8}).dense_rows(16).at_least(0, bytes);
    }
    carver.memory_ = given ? given->data : call.scratch(bytes);
    return lay_out(carver);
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

// Cuts one-token requests into fixed parts: as many as keep each within `most_rows` partial rows.
inline void allow_fixed_parts(const Call& call, const Requests& requests, int most_rows,
                              ScheduleShape& shape) {
  const int heads = requests.heads.divisor * requests.head_sets;
  if (2 * heads > most_rows) return;
  shape.fixed_parts = std::min(most_rows / heads, kMaxFixedParts);
  shape.part_rows = requests.heads.divisor;
  call.count("the rows of partial results, with batch_invariant,",
             int64_t{requests.batch} * heads * shape.fixed_parts);
}

inline PlanParams carve_plan(Carver& carver, const Requests& requests, const ScheduleShape& shape,
                             bool batch_invariant) {
  const int heads = requests.heads.divisor;
  const bool fit_one_unit = int64_t{requests.most_tokens} * heads <= shape.unit_rows();
  const int further_units = fit_one_unit ? 0 : requests.tokens * heads / shape.unit_rows();
  const int max_units =
      requests.head_sets * (requests.batch * shape.fixed_parts + 2 + further_units);
  const int ranges = shape.fixed_parts > 1 ? requests.sets_in_batch() : shape.gangs;
  return {
      .requests = requests,
      .schedule = {shape, carver.take<WorkItem>(shape.gangs + max_units),
                   carver.take<MergeSummary>(1), carver.take<MergeRange>(ranges)},
      .first_unit = carver.take<int64_t>(requests.batch + 2),
      .unit_start = carver.take<int64_t>(max_units + 1),
      .max_units = max_units,
      .may_split = !batch_invariant,
  };
}

// Between them they cover every request once.
struct Plans {
  PlanParams each[2];
  int count = 1;

  // For batch invariance: a request's kernel then follows from its own number of tokens.
  static Plans by_request(const Requests& requests, int few_tokens, auto plan_few, auto plan_many) {
    Requests few = requests, many = requests;
    few.most_tokens = few_tokens, many.fewest_tokens = few_tokens + 1;
    if (!requests.qo_indptr) return {{plan_few(few)}};
    return {{plan_few(few), plan_many(many)}, 2};
  }

  const PlanParams* begin() const { return each; }
  const PlanParams* end() const { return each + count; }
};

inline AttentionOutput checked_output(const Call& call, const TensorView& out,
                                      const OptionalTensor& lse, const OptionalTensor& sinks,
                                      const PlanParams& plan, Dim tokens, Dim heads, Dim width) {
  check(out).shape({tokens, heads, width}).dtype(k16Bit).dense_rows(8).writable();
  if (lse) check(*lse).shape({tokens, heads}).dtype({DType::kF32}).writable();
  if (sinks) check(*sinks).shape({heads}).dtype({DType::kF32}).contiguous();
  const ScheduleShape& shape = plan.schedule.shape;
  const int64_t fixed = int64_t{plan.requests.sets_in_batch()} * shape.fixed_parts;
  // Without fixed parts, only a gang's two ends are split.
  const int64_t rows = (shape.fixed_parts > 1 ? fixed
                        : plan.may_split      ? 2 * shape.gangs
                                              : 0) *
                       shape.part_rows;
  return Carver::carve(call, {}, [&](Carver& carver) {
    return AttentionOutput{strided<2>(out),
                           strided<2>(lse),
                           sinks ? sinks->as<float>() : nullptr,
                           carver.take<bf16>(rows * width),
                           carver.take<float>(rows),
                           {FastDiv::by(heads)},
                           int(width)};
  });
}

inline Profiler checked_profiler(const OptionalTensor& records) {
  if (!records) return {};
  check(*records).shape({any("records"), 4}).dtype({DType::kI64}).contiguous().at_least(0, 1);
  return {records->as<int64_t>(), int(records->size(0) - 1)};
}

template <class Params>
void plan_attend_and_merge(const Call& call, const PlanParams& planning, const OptionalTensor& plan,
                           const Params& p, Profiler profiler = {}) {
  if (!plan) launch(planning, call.stream());
  launch(p, call.stream());
  const Fault stale = plan ? call.fault(*plan, "was made for other lengths or qo_indptr") : Fault{};
  launch(MergeSplitsParams{p.requests, stale, p.schedule, p.output, profiler}, call.stream());
}

}  // namespace aiter_like
