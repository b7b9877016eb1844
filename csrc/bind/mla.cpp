#include "host/mla.h"

namespace aiter_like {
namespace {

// One schedule lets decodes, which wait for memory, run beside prefills, which do not. But if the
// tokens divide evenly among the requests, its CTA groups are sized for the mean request, and a
// decode would leave most of its group idle. Drafts are short, and usually do have equal lengths.
bool may_hide_decodes(const Requests& requests, int mean_rows) {
  constexpr int kLongestDraft = 4;
  return requests.batch > 1 && requests.tokens % requests.batch == 0 &&
         requests.tokens / requests.batch > kLongestDraft && mean_rows > mla_tile(mean_rows).rows;
}

// The kernel suits the mean request. A batch-invariant result may not depend on that, so then only
// requests with one token take a small tile.
Plans planning(const Call& call, const Requests& requests, bool batch_invariant,
               const OptionalTensor& schedule) {
  constexpr int kPartialRows = 128;   // for each request: about 128 KiB
  constexpr int kUnsplitKeys = 1024;  // so that a batch of 32 keeps an H100's memory busy
  const int heads = requests.heads.divisor;
  return BumpAllocator::lay_out(call, schedule, [&](BumpAllocator& memory) -> Plans {
    const auto plan = [&](const Requests& some, int rows) {
      ScheduleShape shape = mla_shape(call, some, mla_tile(rows));
      if (batch_invariant && rows == heads) allow_fixed_splits(call, some, kPartialRows, shape);
      if (shape.has_cheap_splits) shape.unsplit_keys = kUnsplitKeys;
      return allocate_plan(memory, some, shape, batch_invariant);
    };
    const int rows =
        batch_invariant ? heads : ceil_div(requests.tokens * heads, std::max(requests.batch, 1));
    if (batch_invariant ? !mla_tile(rows).has_cheap_splits : !may_hide_decodes(requests, rows))
      return {{plan(requests, rows)}};
    return Plans::by_request(
        requests, 1, [&](const Requests& some) { return plan(some, heads); },
        [&](const Requests& some) { return plan(some, INT32_MAX); });
  });
}

AL_OP(plan_attention, const TensorView& kv_lens, const OptionalTensor& qo_indptr,
      int64_t num_tokens, int64_t num_heads, bool causal, bool batch_invariant,
      const TensorView& schedule) {
  const Requests requests =
      checked_requests(call, kv_lens, qo_indptr, Dim("num_tokens", num_tokens), num_heads, causal);
  for (const PlanParams& plan : planning(call, requests, batch_invariant, schedule))
    launch(plan, call.stream());
}

// A TMA box holds the heads of one token. With one token to a request, it may run past the last.
bool has_short_runs(const MLAParams& p) {
  return (p.group.divisor % kMLARunRows && p.requests.qo_indptr) || p.page_table.pages.size == 0 ||
         p.page_table.page_size.divisor % kMLARunRows;
}

// Whether every field holds fp8 values of one format, with a single scale. Scores are then products
// of fp8 values: q_scale * ckv_scale times those of the latent parts, and likewise for the rope
// parts.
bool has_fp8_operands(const SourceTensors& queries, const SourceTensors& cache) {
  const DType format = queries.latent.dtype;
  const auto suits = [&](const SourceTensors& t) {
    return t.latent.dtype == format && t.latent_scale->rank < 3 &&
           (!t.rope || t.rope->size(2) == 0 || t.rope->dtype == format);
  };
  return is_fp8(format) && suits(queries) && suits(cache);
}

AL_OP(mla_attention, const TensorView& q_nope, const OptionalTensor& q_pe,
      const TensorView& ckv_cache, const OptionalTensor& kpe_cache, const TensorView& page_table,
      const TensorView& kv_lens, const OptionalTensor& qo_indptr, const OptionalTensor& kv_indptr,
      const OptionalTensor& q_scale, const OptionalTensor& ckv_scale,
      const OptionalTensor& kpe_scale, const OptionalTensor& sinks, double sm_scale, bool causal,
      bool value_includes_pe, bool batch_invariant, const OptionalTensor& plan,
      const TensorView& out, const OptionalTensor& lse, const OptionalTensor& profile) {
  const QueryDims q = checked_query_dims(call, q_nope, q_pe, out, sm_scale, value_includes_pe);
  const SourceTensors queries{q_nope, q_pe, q_scale, q_scale, "q_scale", "q_scale"};
  const SourceTensors cache{ckv_cache, kpe_cache, ckv_scale, kpe_scale, "ckv_scale", "kpe_scale"};
  const DType dtype = operand_dtype({queries, cache}, out);
  const Requests requests = checked_requests(call, kv_lens, qo_indptr, q.tokens, q.heads, causal);
  MLAParams p{};
  p.group = requests.heads, p.dtype = dtype, p.sm_scale = sm_scale;
  p.sources[p.kQueries] = checked_source(queries, q.tokens, q.heads, q.latent, q.rope, dtype);
  p.sources[p.kCache] =
      checked_source(cache, any("pages"), any("page_size"), q.latent, q.rope, dtype);
  p.page_table = checked_page_table(call, page_table, kv_indptr, kv_lens, ckv_cache);
  p.profiler = checked_profiler(profile);
  const ScaleTensors scales = single_scales(call, {&q_scale, &ckv_scale, &kpe_scale});
  for (const PlanParams& scheduling : planning(call, requests, batch_invariant, plan)) {
    p.requests = scheduling.requests, p.schedule = scheduling.schedule;
    p.output = checked_output(call, out, lse, sinks, scheduling, q.tokens, q.heads, q.value);
    p.features = mla_features(p) | (has_short_runs(p) ? kShortRuns : 0) |
                 (has_fp8_operands(queries, cache) ? kFp8Queries : 0);
    if (out.numel() > 0) plan_attend_and_merge(call, scheduling, plan, p, scales, p.profiler);
  }
}

}  // namespace
}  // namespace aiter_like
