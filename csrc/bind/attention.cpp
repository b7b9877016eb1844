#include "params/attention.h"

#include <cmath>

#include "host/numbers.h"
#include "host/schedule.h"

namespace aiter_like {
namespace {

using enum DType;

// What a schedule depends on, besides the requests' lengths.
struct Settings {
  int64_t heads, kv_heads, window_left, window_right;
  bool batch_invariant;
};

// A decode tile has as many split-KV warps as it can while each KV head of each request may have a
// tile in progress. That affects the bits, so with batch_invariant it suits a middling batch.
int tiles_per_sm(const Call& call, int64_t batch, const Settings& s) {
  constexpr int kMiddlingBatch = 32;
  const int64_t wanted = (s.batch_invariant ? kMiddlingBatch : batch) * s.kv_heads;
  const AttentionVariant built = attention_variant();
  int tiles = built.has_split_kv_warps ? 1 : built.decode_waves;
  while (tiles < built.decode_waves && tiles * call.stream().compute_units < wanted) tiles *= 2;
  return tiles;
}

Requests in_sets(Requests requests, const Settings& s, int group_ctas) {
  requests.heads = FastDiv::by(group_ctas * (s.heads / s.kv_heads));
  requests.head_sets = s.kv_heads / group_ctas;
  requests.window_left = s.window_left < kMaxKeys ? s.window_left : -1;
  if (requests.window_right < 0 && s.window_right < requests.tokens)
    requests.window_right = s.window_right;
  return requests;
}

PlanParams decode_plan(const Call& call, BumpAllocator& memory, Requests requests,
                       const Settings& s, int rows) {
  constexpr int kMaxGroupCtas = 8;
  constexpr int kPartialRows = 512;  // for each request: 128 KiB at a width of 128
  int size = kMaxGroupCtas;
  while (s.kv_heads % size) --size;
  const int tiles = tiles_per_sm(call, requests.batch, s);
  const int groups = std::clamp(call.stream().compute_units * tiles / size, 1, kMaxCtaGroups);
  ScheduleShape shape{rows, kDecodeKeys, size, groups, true};
  requests = in_sets(requests, s, size);
  if (s.batch_invariant) allow_fixed_splits(call, requests, kPartialRows, shape);
  PlanParams plan = allocate_plan(memory, requests, shape, s.batch_invariant);
  plan.may_idle = tiles == 1 && attention_variant().has_split_kv_warps && !s.batch_invariant;
  return plan;
}

PlanParams prefill_plan(const Call& call, BumpAllocator& memory, const Requests& requests,
                        const Settings& s) {
  const ScheduleShape shape{attention_variant().prefill_rows, kPrefillKeys, 1,
                            std::min(call.stream().compute_units, kMaxCtaGroups)};
  PlanParams plan = allocate_plan(memory, in_sets(requests, s, 1), shape, s.batch_invariant);
  plan.may_be_dynamic = true;
  return plan;
}

// Each request that fits in a decode tile takes one, and the others take prefill tiles. Only the
// device knows which is which, so a batch that may hold both has two schedules. A batch of a few
// rows is not worth the launches of a second one, unless its results must not depend on the batch.
Plans planning(const Call& call, const Requests& requests, const Settings& s,
               const OptionalTensor& schedule) {
  call.require(s.window_left >= -1, "window_left must be at least -1, got ", s.window_left);
  call.require(s.window_right >= -1, "window_right must be at least -1, got ", s.window_right);
  call.require(s.window_right <= 0 || requests.window_right < 0, "window_right=", s.window_right,
               " needs causal=False");
  call.count("batch * kv_heads", (requests.batch + 2) * s.kv_heads + requests.tokens * s.heads);
  const int group = s.heads / s.kv_heads, batch = std::max(requests.batch, 1);
  const int few = kDecodeRows / group, mean = std::max(ceil_div(requests.tokens, batch), 1);
  constexpr int kFewRows = 256;
  const bool is_all_decode =
      mean <= few && (mean == 1 || batch == 1 || requests.tokens * group <= kFewRows);
  // Without split-KV warps, too few waves would be at work on batch-invariant decode tiles.
  const bool is_all_prefill =
      few == 0 ||
      (s.batch_invariant ? !attention_variant().has_split_kv_warps : batch == 1 && mean > few);
  return BumpAllocator::lay_out(call, schedule, [&](BumpAllocator& memory) -> Plans {
    if (is_all_prefill) return {{prefill_plan(call, memory, requests, s)}};
    if (is_all_decode && !s.batch_invariant)
      return {{decode_plan(call, memory, requests, s, mean * group)}};
    return Plans::by_request(
        requests, few,
        [&](const Requests& some) { return decode_plan(call, memory, some, s, few * group); },
        [&](const Requests& some) { return prefill_plan(call, memory, some, s); });
  });
}

AL_OP(plan_gqa_attention, const TensorView& kv_lens, const OptionalTensor& qo_indptr,
      int64_t num_tokens, int64_t num_heads, int64_t num_kv_heads, bool causal, int64_t window_left,
      int64_t window_right, bool batch_invariant, const TensorView& schedule) {
  const Requests requests =
      checked_requests(call, kv_lens, qo_indptr, Dim("num_tokens", num_tokens), num_heads, causal);
  const Settings settings{num_heads, num_kv_heads, window_left, window_right, batch_invariant};
  for (const PlanParams& plan : planning(call, requests, settings, schedule))
    launch(plan, call.stream());
}

PageTable ragged_table(const TensorView& kv_indptr, const TensorView& k) {
  return {{k.data, {0, 1}}, indices(kv_indptr), true, int(k.size(0)), FastDiv::by(1)};
}

Requests checked_ragged_requests(const Call& call, const TensorView& kv_indptr,
                                 const TensorView& qo_indptr, Dim tokens, Dim heads, int keys,
                                 bool causal) {
  check(kv_indptr).shape({any("batch+1")}).at_least(0, 1);
  TensorView starts = kv_indptr;
  --starts.shape[0];
  Requests requests = checked_requests(call, starts, qo_indptr, tokens, heads, causal);
  requests.kv_lens = {};
  requests.key_indptr = indices(kv_indptr);
  requests.fixed_keys = keys;
  requests.bad_length = call.fault(
      kv_indptr, "decreases, runs past the keys or marks over 2^24; that request was skipped");
  return requests;
}

HeadScale checked_scale(double constant, std::initializer_list<const OptionalTensor*> tensors,
                        Dim kv_heads) {
  HeadScale scale{float(constant)};
  Strided<1>* next = scale.values;
  for (const OptionalTensor* tensor : tensors) {
    if (!*tensor) continue;
    const TensorView& values = **tensor;
    check(values).dtype({kF32});
    if (values.numel() != 1) check(values).shape({kv_heads});
    *next++ = values.numel() == 1 ? Strided<1>{values.data, {0}, kF32} : strided<1>(values);
  }
  return scale;
}

CustomMask checked_mask(const Call& call, const OptionalTensor& mask, bool is_padded) {
  if (!mask) return {};
  check(*mask).shape({any("entries")}).dtype({kBool, kU8}).contiguous();
  const bool is_packed = mask->dtype == kU8;
  return {mask->as<uint8_t>(),
          mask->numel() * (is_packed ? 8 : 1),
          true,
          is_packed,
          is_padded,
          call.fault(*mask, "ends before a request's part does; that request was skipped"),
          call.fault(*mask,
                     "is longer than the requests' queries times keys, so the output is "
                     "wrong; uint8 means 8 entries in each byte, and bool one")};
}

OnTheFlyRope checked_rope(const Call& call, std::optional<double> theta, double scale,
                          const OptionalTensor& q_positions, const OptionalTensor& k_offsets,
                          Dim tokens, Dim batch, int64_t width) {
  if (!theta) return {};
  positive(call, "rope's theta", *theta), positive(call, "rope's scale", scale);
  if (q_positions) check(*q_positions).shape({tokens}).dtype(kIndexTypes);
  if (k_offsets) check(*k_offsets).shape({batch}).dtype(kIndexTypes);
  return {true, -2 * std::log2(*theta) / width, 1 / scale, indices(q_positions),
          indices(k_offsets)};
}

Features features_of(const AttentionParams& p) {
  const auto feature = [](Features bit, bool is_used) { return is_used ? bit : 0; };
  return (p.tile_counter ? kPrefill : kDecode) | feature(kRagged, p.page_table.is_ragged) |
         feature(kWindow, p.requests.window_left >= 0 || p.requests.window_right > 0) |
         feature(kCustomMask, p.mask.is_given) |
         feature(p.soft_cap > kModestSoftCap ? kLargeSoftCap : kSoftCap, p.soft_cap > 0) |
         feature(kAlibi, p.alibi_slopes) | format_feature(p.k.dtype) |
         feature(kUnrotatedRows, p.rope.is_given) | feature(kFp8Queries, is_fp8(p.q.dtype));
}

// It has either `page_table`, `kv_lens` and the caches, or the ragged `k` and `v`.
AL_OP(attention, const TensorView& q, const OptionalTensor& k_cache, const OptionalTensor& v_cache,
      const OptionalTensor& k, const OptionalTensor& v, const OptionalTensor& page_table,
      const OptionalTensor& kv_lens, const OptionalTensor& qo_indptr,
      const OptionalTensor& kv_indptr, double sm_scale, bool causal, int64_t window_left,
      int64_t window_right, double logits_soft_cap, const OptionalTensor& mask, bool padded_mask,
      const OptionalTensor& alibi_slopes, std::optional<double> rope_theta, double rope_scale,
      const OptionalTensor& q_positions, const OptionalTensor& k_offsets,
      const OptionalTensor& q_scale, double q_factor, const OptionalTensor& k_scale,
      double k_factor, const OptionalTensor& v_scale, double v_factor,
      const OptionalTensor& out_scale, double out_factor, const OptionalTensor& sinks,
      bool batch_invariant, const OptionalTensor& plan, const TensorView& out,
      const OptionalTensor& lse) {
  const TensorView &keys = (page_table ? k_cache : k).value(),
                   &values = (page_table ? v_cache : v).value();
  const AttentionVariant built = attention_variant();
  const Dim key_dim("head_dim", built.key_dim), value_dim("value_dim", built.value_dim);
  const auto [tokens, heads, width] = check(q).dims("tokens", "heads", "head_dim");
  check(q)
      .shape({tokens, heads, key_dim})
      .dtype({built.dtype, kE4M3, kE4M3Fnuz})
      .dense_rows(16 / q.item_bytes);
  if (page_table) {
    const auto [pages, page_size, kv_heads, _] =
        check(keys).dims("pages", "page_size", "kv_heads", "head_dim");
    check(keys).shape({pages, page_size, kv_heads, key_dim});
    check(values).shape({pages, page_size, kv_heads, value_dim});
  } else {
    const auto [rows, kv_heads, _] = check(keys).dims("keys", "kv_heads", "head_dim");
    check(keys).shape({rows, kv_heads, key_dim});
    check(values).shape({rows, kv_heads, value_dim});
  }
  is_fp8(q.dtype) ? check(keys).dtype_of(q) : check(keys).dtype({q.dtype, kE4M3, kE4M3Fnuz});
  check(keys).dense_rows(16 / keys.item_bytes);
  is_fp8(keys.dtype) ? check(out).dtype({built.dtype, keys.dtype}) : check(out).dtype_of(q);
  check(out).require(is_fp8(out.dtype) || (!out_scale && out_factor == 1),
                     "be fp8 if out_scale is given, got ", out.dtype);
  if (out_scale) check(*out_scale).one_element().dtype({kF32});
  check(values).dtype_of(keys).dense_rows(16 / values.item_bytes);
  const Dim kv_heads("kv_heads", keys.size(-2));
  check(q).require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0,
                   "have a number of heads that is a positive multiple of ", keys.name, "'s ",
                   kv_heads.size, ", got ", heads.size);
  positive(call, "sm_scale", sm_scale), positive(call, "v_scale", v_factor);
  positive(call, "k_scale", k_factor), positive(call, "q_scale", q_factor);
  positive(call, "out_scale", out_factor);
  const float score_factor =
      positive(call, "sm_scale * q_scale * k_scale", sm_scale * q_factor * k_factor);
  if (logits_soft_cap != 0) positive(call, "logits_soft_cap", logits_soft_cap);
  if (alibi_slopes) check(*alibi_slopes).shape({heads}).dtype({kF32}).contiguous();

  const Requests requests =
      page_table ? checked_requests(call, kv_lens.value(), qo_indptr, tokens, heads, causal)
                 : checked_ragged_requests(call, kv_indptr.value(), qo_indptr.value(), tokens,
                                           heads, call.count("keys", keys.size(0)), causal);
  const Settings settings{heads, kv_heads, window_left, window_right, batch_invariant};
  AttentionParams p{};
  p.group = FastDiv::by(heads / kv_heads);
  p.page_table = page_table ? checked_page_table(call, *page_table, kv_indptr, *kv_lens, keys)
                            : ragged_table(*kv_indptr, keys);
  p.soft_cap = logits_soft_cap;
  p.alibi_slopes = alibi_slopes ? alibi_slopes->as<float>() : nullptr;
  p.q = strided<2>(q);
  p.k = strided<3>(page_table ? keys : keys.unsqueeze(0));
  p.v = strided<3>(page_table ? values : values.unsqueeze(0));
  p.tiles_per_sm = tiles_per_sm(call, requests.batch, settings);
  p.score_scale = checked_scale(score_factor, {&q_scale, &k_scale}, kv_heads);
  p.value_scale = checked_scale(v_factor, {&v_scale}, kv_heads);
  p.mask = checked_mask(call, mask, padded_mask);
  p.rope = checked_rope(call, rope_theta, rope_scale, q_positions, k_offsets, tokens,
                        Dim("batch", requests.batch), key_dim);
  const ScaleTensors scales = scale_tensors(call, {&q_scale, &k_scale, &v_scale, &out_scale});

  const Plans plans = planning(call, requests, settings, plan);
  constexpr int kCounterBytes = 256;
  const bool has_prefill = plans.each[plans.count - 1].may_be_dynamic;
  int* const counter = has_prefill ? reinterpret_cast<int*>(call.scratch(kCounterBytes)) : nullptr;
  p.is_counter_zero = plans.count > 1;
  for (const PlanParams& scheduling : plans) {
    p.requests = scheduling.requests, p.schedule = scheduling.schedule;
    p.output = checked_output(call, out, lse, sinks, scheduling, tokens, heads, value_dim);
    p.output.heads = {p.requests.heads, FastDiv::by(tokens * p.requests.heads.divisor)};
    p.output.partial_dtype = built.dtype, p.output.out_factor = 1 / out_factor;
    p.output.out_scale = out_scale ? out_scale->as<float>() : nullptr;
    if (tokens == 0) return;
    p.tile_counter = scheduling.may_be_dynamic ? counter : nullptr;
    p.features = features_of(p);
    plan_attend_and_merge(call, scheduling, plan, p, scales, {},
                          p.tile_counter ? nullptr : counter);
  }
}

}  // namespace
}  // namespace aiter_like
