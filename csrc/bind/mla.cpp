#include "host/mla.h"

namespace aiter_like {
namespace {

// One schedule lets decodes, which wait for memory, run beside prefills, which do not. But its tile
// and CTA groups are sized for the mean request. If the tokens divide evenly among the requests, a
// decode would leave most of its group idle, and a small tile would be slow for a long request.
// Drafts are short, and usually do have equal lengths.
bool needs_two_schedules(const Requests& requests, int mean_rows, int64_t max_query_len) {
  constexpr int kLongestDraft = 4;
  if (requests.batch < 2 || !requests.qo_indptr) return false;
  const int rows = mla_tile(mean_rows).rows;
  if (rows < mla_tile(INT32_MAX).rows) return max_query_len > kLongestDraft;
  return requests.tokens % requests.batch == 0 &&
         requests.tokens / requests.batch > kLongestDraft && mean_rows > rows;
}

// The kernel suits the mean request. A batch-invariant result may not depend on that, nor on its
// own request's number of queries, so then it is the largest.
Plans planning(const Call& call, BumpAllocator& memory, const Requests& requests,
               int64_t max_query_len, bool batch_invariant) {
  const int heads = requests.heads.divisor;
  if (batch_invariant) {
    constexpr int kLog2Segment = 10;
    ScheduleShape shape = mla_shape(call, requests, mla_tile(INT32_MAX));
    allow_segments(shape, kLog2Segment, kMLAMaxValue);
    shape.staged_rows = kStagedSegments * shape.blocks() * shape.tile_rows;
    const PlanParams plan = allocate_plan(memory, requests, shape, true);
    call.require(shape.cta_groups + plan.max_work_tiles < kMostInvariantItems,
                 "with batch_invariant, a call has at most 2^22 requests and tiles of rows, got ",
                 plan.max_work_tiles);
    return {{plan}};
  }
  const auto plan = [&](const Requests& some, int rows) {
    return allocate_plan(memory, some, mla_shape(call, some, mla_tile(rows)), false);
  };
  const int rows = ceil_div(requests.tokens * heads, std::max(requests.batch, 1));
  if (!needs_two_schedules(requests, rows, max_query_len)) return {{plan(requests, rows)}};
  return Plans::by_request(
      requests, 1, [&](const Requests& some) { return plan(some, heads); },
      [&](const Requests& some) { return plan(some, INT32_MAX); });
}

AL_OP(plan_attention, const TensorView& kv_lens, const OptionalTensor& qo_indptr,
      int64_t num_tokens, int64_t num_heads, bool causal, int64_t window_left, int64_t window_right,
      int64_t max_query_len, bool batch_invariant, const TensorView& schedule) {
  Requests requests =
      checked_requests(call, kv_lens, qo_indptr, Dim("num_tokens", num_tokens), num_heads, causal);
  set_window(call, requests, window_left, window_right);
  const Plans plans = BumpAllocator::lay_out(call, schedule, [&](BumpAllocator& memory) {
    return planning(call, memory, requests, max_query_len, batch_invariant);
  });
  for (const PlanParams& plan : plans) launch(plan, call.stream());
}

// A TMA box holds the heads of one token. With one token to a request, it may run past the last.
bool has_short_runs(const MLAParams& p) {
  return (p.group.divisor % kMLARunRows && p.requests.qo_indptr) || p.page_table.pages.size == 0 ||
         p.page_table.page_size.divisor % kMLARunRows;
}

// Whether every field holds fp8 values of one format, with a single scale. Scores are then products
// of fp8 values: q_scale * ckv_scale times those of the latent parts, and likewise for the rope
// parts.
bool has_fp8_operands(const MLAParams& p) {
  const DType format = p.sources[p.kQueries].latent.data.dtype;
  return std::ranges::all_of(p.sources, [&](const RowSource& source) {
    return source.latent.has_single_scale && source.latent.data.dtype == format &&
           (source.rope.width == 0 || source.rope.data.dtype == format);
  });
}

// Whether the cache is laid out as the fused op's: with e8m0 scales, and a 16-bit rope part.
bool has_fused_cache(const MLAParams& p) {
  const auto& [latent, rope] = p.sources[p.kCache];
  if (rope.is_quantized()) return false;
  if (latent.is_fp4()) return latent.has_packed_scales();
  return (latent.adjacent_scales == 4 || latent.adjacent_scales == 8) &&
         !p.sources[p.kQueries].latent.is_fp4();
}

// With 64 rows the products limit the speed, so queries with one scale stay fp8 on such a cache
// too.
bool has_fp8_queries(const MLAParams& p) {
  return has_fp8_operands(p) ||
         (p.sources[p.kQueries].latent.has_single_scale && p.schedule.shape.tile_rows == 64 &&
          has_fused_cache(p) && !p.sources[p.kCache].latent.is_fp4());
}

Features dense_features(const MLAParams& p) {
  const auto feature = [](Features bit, bool is_on) { return is_on ? bit : 0; };
  const Features common = mla_features(p);
  const bool is_usual = p.row_width() == kMLAMaxLatent + kMLAMaxRope &&
                        p.page_table.pages.size > 0 && p.page_table.page_size.divisor % 16 == 0 &&
                        (has_fp8_operands(p) || has_fused_cache(p));
  return common | feature(kShortRuns, has_short_runs(p)) |
         feature(kFp8Queries, has_fp8_queries(p)) |
         feature(kIrregularRows, common & (kAnyFp8 | kE2M1Rows) && !is_usual) |
         feature(kWindow, p.requests.window_left >= 0 || p.requests.window_right > 0);
}

AL_OP(mla_attention, const TensorView& q_nope, const OptionalTensor& q_pe,
      const TensorView& ckv_cache, const OptionalTensor& kpe_cache, const TensorView& page_table,
      const TensorView& kv_lens, const OptionalTensor& qo_indptr, const OptionalTensor& kv_indptr,
      const OptionalTensor& q_scale, const OptionalTensor& ckv_scale,
      const OptionalTensor& kpe_scale, const OptionalTensor& sinks, double sm_scale, bool causal,
      int64_t window_left, int64_t window_right, double logits_soft_cap, bool value_includes_pe,
      double empty_lse, int64_t max_query_len, bool batch_invariant, const OptionalTensor& plan,
      const TensorView& out, const OptionalTensor& lse, const OptionalTensor& profile) {
  const QueryDims q = checked_query_dims(call, q_nope, q_pe, out, sm_scale, value_includes_pe);
  const SourceTensors queries{q_nope, q_pe, q_scale, q_scale, "q_scale", "q_scale"};
  const SourceTensors cache{ckv_cache, kpe_cache, ckv_scale, kpe_scale, "ckv_scale", "kpe_scale"};
  const DType dtype = operand_dtype({queries, cache}, out);
  Requests requests = checked_requests(call, kv_lens, qo_indptr, q.tokens, q.heads, causal);
  set_window(call, requests, window_left, window_right);
  MLAParams p{};
  p.group = requests.heads, p.dtype = dtype, p.sm_scale = sm_scale;
  p.sources[p.kQueries] = checked_source(queries, q.tokens, q.heads, q.latent, q.rope, dtype);
  p.sources[p.kCache] =
      checked_source(cache, any("pages"), any("page_size"), q.latent, q.rope, dtype);
  p.page_table = checked_page_table(call, page_table, kv_indptr, kv_lens, ckv_cache);
  p.soft_cap = checked_soft_cap(call, logits_soft_cap);
  p.profiler = checked_profiler(profile);
  const ScaleTensors scales = single_scales(call, {&q_scale, &ckv_scale, &kpe_scale});
  AttentionOutput output = checked_output(out, lse, sinks, q.tokens, q.heads, q.value);
  output.empty_lse = empty_lse;
  const Launches launches = Launches::of(call, plan, output, [&](BumpAllocator& memory) {
    return planning(call, memory, requests, max_query_len, batch_invariant);
  });
  for (int i = 0; i < launches.plans.count && out.numel() > 0; ++i) {
    const PlanParams& scheduling = launches.plans.each[i];
    p.requests = scheduling.requests, p.schedule = scheduling.schedule;
    p.output = launches.outputs[i];
    p.features = dense_features(p) | (batch_invariant ? kInvariant : 0);
    defer_single_scales(p, false);
    plan_attend_and_merge(call, scheduling, plan, p, scales, p.profiler);
  }
}

}  // namespace
}  // namespace aiter_like
