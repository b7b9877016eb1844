#include "host/mla.h"

namespace aiter_like {
namespace {

// The kernel suits the mean request. A batch-invariant result may not depend on that, so then only
// requests with one token take a narrow one.
Plans planning(const Call& call, const Requests& requests, bool batch_invariant,
               const OptionalTensor& memory) {
  constexpr int kPartialRows = 128;       // for each request: about 128 KiB
  constexpr int kNarrowUncutKeys = 1024;  // so that a batch of 32 keeps an H100's memory busy
  const int heads = requests.heads.divisor;
  return Carver::carve(call, memory, [&](Carver& carver) -> Plans {
    const auto plan = [&](const Requests& some, int rows) {
      ScheduleShape shape = mla_shape(call, some, mla_tile(rows));
      if (batch_invariant && rows == heads) allow_fixed_parts(call, some, kPartialRows, shape);
      if (shape.is_narrow) shape.uncut_keys = kNarrowUncutKeys;
      return carve_plan(carver, some, shape, batch_invariant);
    };
    if (!batch_invariant)
      return {{plan(requests, ceil_div(requests.tokens * heads, std::max(requests.batch, 1)))}};
    if (!mla_tile(heads).is_narrow) return {{plan(requests, heads)}};
    return Plans::by_request(
        requests, 1, [&](const Requests& some) { return plan(some, heads); },
        [&](const Requests& some) { return plan(some, INT32_MAX); });
  });
}

void plan_attention(const Call& call, const TensorView& kv_lens, const OptionalTensor& qo_indptr,
                    int64_t num_tokens, int64_t num_heads, bool causal, bool batch_invariant,
                    const TensorView& schedule) {
  const Requests requests =
      checked_requests(call, kv_lens, qo_indptr, Dim("num_tokens", num_tokens), num_heads, causal);
  for (const PlanParams& plan : planning(call, requests, batch_invariant, schedule))
    launch(plan, call.stream());
}
AL_EXPORT(plan_attention);

PageList checked_page_list(const Call& call, const TensorView& page_table,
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
                            "holds a length that exceeds the request's pages in "
                            "page_table; the rest was skipped"),
  };
}

void mla_attention(const Call& call, const TensorView& q_nope, const OptionalTensor& q_pe,
                   const TensorView& ckv_cache, const OptionalTensor& kpe_cache,
                   const TensorView& page_table, const TensorView& kv_lens,
                   const OptionalTensor& qo_indptr, const OptionalTensor& kv_indptr,
                   const OptionalTensor& q_scale, const OptionalTensor& ckv_scale,
                   const OptionalTensor& kpe_scale, const OptionalTensor& sinks, double sm_scale,
                   bool causal, bool value_includes_pe, bool batch_invariant,
                   const OptionalTensor& plan, const TensorView& out, const OptionalTensor& lse,
                   const OptionalTensor& profile) {
  const QueryDims q = checked_query_dims(call, q_nope, q_pe, out, sm_scale, value_includes_pe);
  const SourceTensors queries{q_nope, q_pe, q_scale, q_scale, "q_scale", "q_scale"};
  const SourceTensors cache{ckv_cache, kpe_cache, ckv_scale, kpe_scale, "ckv_scale", "kpe_scale"};
  const DType dtype = operand_dtype({queries, cache}, out);
  const Requests requests = checked_requests(call, kv_lens, qo_indptr, q.tokens, q.heads, causal);
  MLAParams p{
      .dtype = dtype,
      .sources = {checked_source(queries, q.tokens, q.heads, q.latent, q.rope, dtype),
                  checked_source(cache, any("pages"), any("page_size"), q.latent, q.rope, dtype)},
      .has_fp8 = queries.has_fp8() || cache.has_fp8(),
      .page_list = checked_page_list(call, page_table, kv_indptr, kv_lens, ckv_cache),
      .sm_scale = float(sm_scale),
      .profiler = checked_profiler(profile),
  };
  for (const PlanParams& scheduling : planning(call, requests, batch_invariant, plan)) {
    p.requests = scheduling.requests, p.schedule = scheduling.schedule;
    p.output = checked_output(call, out, lse, sinks, scheduling, q.tokens, q.heads, q.value);
    if (out.numel() > 0) plan_attend_and_merge(call, scheduling, plan, p, p.profiler);
  }
}
AL_EXPORT(mla_attention);

}  // namespace
}  // namespace aiter_like
