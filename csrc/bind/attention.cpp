#include "params/attention.h"

#include <cmath>

#include "host/schedule.h"

namespace aiter_like {
namespace {

using enum DType;

// What a schedule depends on, besides the requests' lengths.
struct Settings {
  int64_t heads, kv_heads, window_left;
  bool batch_invariant;
};

// Crews are as large as they can be while each KV head of each request may have one to itself.
// Their size affects the bits, so with batch_invariant it is the one that suits a middling batch.
int crews_per_unit(const Call& call, int64_t batch, const Settings& s) {
  constexpr int kMiddlingBatch = 32;
  const int64_t wanted = (s.batch_invariant ? kMiddlingBatch : batch) * s.kv_heads;
  const AttentionVariant built = attention_variant();
  int crews = built.has_crews ? 1 : built.narrow_waves;
  while (crews < built.narrow_waves && crews * call.stream().compute_units < wanted) crews *= 2;
  return crews;
}

Requests in_sets(Requests requests, const Settings& s, int gang_size) {
  requests.heads = FastDiv::by(gang_size * (s.heads / s.kv_heads));
  requests.head_sets = s.kv_heads / gang_size;
  requests.window_left = s.window_left < kMaxKeys ? s.window_left : -1;
  return requests;
}

PlanParams narrow_plan(const Call& call, Carver& carver, Requests requests, const Settings& s,
                       int rows) {
  constexpr int kMaxGangSize = 8;
  constexpr int kPartialRows = 512;  // for each request: 128 KiB at a width of 128
  int size = kMaxGangSize;
  while (s.kv_heads % size) --size;
  const int crews = crews_per_unit(call, requests.batch, s);
  const int gangs = std::clamp(call.stream().compute_units * crews / size, 1, kMaxGangs);
  ScheduleShape shape{rows, kNarrowKeys, size, gangs, true};
  requests = in_sets(requests, s, size);
  if (s.batch_invariant) allow_fixed_parts(call, requests, kPartialRows, shape);
  PlanParams plan = carve_plan(carver, requests, shape, s.batch_invariant);
  plan.may_idle = crews == 1 && attention_variant().has_crews && !s.batch_invariant;
  return plan;
}

PlanParams wide_plan(const Call& call, Carver& carver, const Requests& requests,
                     const Settings& s) {
  const ScheduleShape shape{attention_variant().wide_rows, kWideKeys, 1,
                            std::min(call.stream().compute_units, kMaxGangs)};
  PlanParams plan = carve_plan(carver, in_sets(requests, s, 1), shape, s.batch_invariant);
  plan.may_queue = true;
  return plan;
}

// Narrow tiles are for batches that look like decode or speculation. A batch-invariant result may
// not depend on how the batch looks, so then they are for each request that fits in one. Without
// crews, too few waves would be at work for that.
Plans planning(const Call& call, const Requests& requests, const Settings& s,
               const OptionalTensor& memory) {
  call.require(s.window_left >= -1, "window_left must be at least -1, got ", s.window_left);
  call.count("batch * kv_heads", (requests.batch + 2) * s.kv_heads + requests.tokens * s.heads);
  const int group = s.heads / s.kv_heads, batch = std::max(requests.batch, 1);
  const int tokens_each = s.batch_invariant ? 1 : std::max(ceil_div(requests.tokens, batch), 1);
  const bool has_narrow = int64_t{tokens_each} * group <= kNarrowRows &&
                          (tokens_each == 1 || requests.tokens % batch == 0) &&
                          (!s.batch_invariant || attention_variant().has_crews);
  return Carver::carve(call, memory, [&](Carver& carver) -> Plans {
    if (!has_narrow) return {{wide_plan(call, carver, requests, s)}};
    if (!s.batch_invariant) return {{narrow_plan(call, carver, requests, s, tokens_each * group)}};
    const int few = kNarrowRows / group;
    return Plans::by_request(
        requests, few,
        [&](const Requests& some) { return narrow_plan(call, carver, some, s, few * group); },
        [&](const Requests& some) { return wide_plan(call, carver, some, s); });
  });
}

void plan_gqa_attention(const Call& call, const TensorView& kv_lens,
                        const OptionalTensor& qo_indptr, int64_t num_tokens, int64_t num_heads,
                        int64_t num_kv_heads, bool causal, int64_t window_left,
                        bool batch_invariant, const TensorView& schedule) {
  const Requests requests =
      checked_requests(call, kv_lens, qo_indptr, Dim("num_tokens", num_tokens), num_heads, causal);
  const Settings settings{num_heads, num_kv_heads, window_left, batch_invariant};
  for (const PlanParams& plan : planning(call, requests, settings, schedule))
    launch(plan, call.stream());
}
AL_EXPORT(plan_gqa_attention);

KeyPages checked_key_pages(const Call& call, const TensorView& page_table,
                           const OptionalTensor& kv_indptr, const TensorView& kv_lens,
                           const TensorView& cache) {
  const int64_t batch = kv_lens.size(0);
  check(page_table).dtype(kIndexTypes);
  check(cache).at_least(1, Dim("page_size", 1));
  KeyPages pages{.indptr = indices(kv_indptr)};
  if (kv_indptr) {
    check(*kv_indptr).dtype(kIndexTypes).shape({Dim("batch+1", batch + 1)});
    check(page_table).shape({any("entries")});
    pages.table = strided<2>(page_table.unsqueeze(0));
  } else {
    check(page_table).shape({Dim("batch", batch), any("max_pages")});
    pages.table = strided<2>(page_table);
  }
  pages.entries = call.count("the page table's length", page_table.size(-1));
  pages.page_size = FastDiv::by(call.count("page_size", cache.size(1)));
  pages.pages = call.bound(page_table, call.count("pages", cache.size(0)),
                           "holds a page past the cache; its keys were skipped");
  pages.overrun = call.fault(kv_lens, "exceeds a request's pages; the other keys were skipped");
  return pages;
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

HeadScale checked_scale(const OptionalTensor& values, double constant, float nudge, Dim kv_heads) {
  if (!values) return {{}, float(constant)};
  check(*values).dtype({kF32});
  if (values->numel() == 1) return {{values->data, {0}, kF32}, float(constant), nudge};
  check(*values).shape({kv_heads});
  return {strided<1>(values), float(constant), nudge};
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

bool is_positive(double value) { return std::isnormal(float(value)) && value > 0; }

OnTheFlyRope checked_rope(const Call& call, std::optional<double> theta, double scale,
                          const OptionalTensor& q_positions, const OptionalTensor& k_offsets,
                          Dim tokens, Dim batch, int64_t width) {
  if (!theta) return {};
  call.require(is_positive(*theta) && is_positive(scale),
               "rope's theta and scale must be positive and finite, got ", *theta, " and ", scale);
  if (q_positions) check(*q_positions).shape({tokens}).dtype(kIndexTypes);
  if (k_offsets) check(*k_offsets).shape({batch}).dtype(kIndexTypes);
  return {true, -2 * std::log2(*theta) / width, 1 / scale, indices(q_positions),
          indices(k_offsets)};
}

// Keys are ragged if there is no `page_table`.
void attention(const Call& call, const TensorView& q, const TensorView& k, const TensorView& v,
               const OptionalTensor& page_table, const OptionalTensor& kv_lens,
               const OptionalTensor& qo_indptr, const OptionalTensor& kv_indptr, double sm_scale,
               bool causal, int64_t window_left, double logits_soft_cap, const OptionalTensor& mask,
               bool padded_mask, const OptionalTensor& alibi_slopes,
               std::optional<double> rope_theta, double rope_scale,
               const OptionalTensor& q_positions, const OptionalTensor& k_offsets,
               const OptionalTensor& k_scale, double k_factor, const OptionalTensor& v_scale,
               double v_factor, const OptionalTensor& sinks, bool batch_invariant,
               const OptionalTensor& plan, const TensorView& out, const OptionalTensor& lse) {
  const AttentionVariant built = attention_variant();
  const Dim key_dim("head_dim", built.key_dim), value_dim("value_dim", built.value_dim);
  const auto [tokens, heads, width] = check(q).dims("tokens", "heads", "head_dim");
  check(q).shape({tokens, heads, key_dim}).dtype({built.dtype}).dense_rows(8);
  check(out).dtype_of(q);
  if (page_table) {
    const auto [pages, page_size, kv_heads, _] =
        check(k).dims("pages", "page_size", "kv_heads", "head_dim");
    check(k).shape({pages, page_size, kv_heads, key_dim});
    check(v).shape({pages, page_size, kv_heads, value_dim});
  } else {
    const auto [keys, kv_heads, _] = check(k).dims("keys", "kv_heads", "head_dim");
    check(k).shape({keys, kv_heads, key_dim});
    check(v).shape({keys, kv_heads, value_dim});
  }
  check(k).dtype({q.dtype, kE4M3, kE4M3Fnuz}).dense_rows(16 / k.item_bytes);
  check(v).dtype_of(k).dense_rows(16 / v.item_bytes);
  const Dim kv_heads("kv_heads", k.size(-2));
  check(q).require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0,
                   "have a number of heads that is a positive multiple of ", k.name, "'s ",
                   kv_heads.size, ", got ", heads.size);
  call.require(is_positive(sm_scale), "sm_scale must be positive and finite, got ", sm_scale);
  call.require(is_positive(k_factor) && is_positive(sm_scale * k_factor),
               "k_scale must be positive and finite, got ", k_factor);
  call.require(is_positive(v_factor), "v_scale must be positive and finite, got ", v_factor);
  call.require(logits_soft_cap == 0 || is_positive(logits_soft_cap),
               "logits_soft_cap must be finite and not negative, got ", logits_soft_cap);
  if (alibi_slopes) check(*alibi_slopes).shape({heads}).dtype({kF32}).contiguous();

  const Requests requests =
      page_table ? checked_requests(call, kv_lens.value(), qo_indptr, tokens, heads, causal)
                 : checked_ragged_requests(call, kv_indptr.value(), qo_indptr.value(), tokens,
                                           heads, call.count("keys", k.size(0)), causal);
  const Settings settings{heads, kv_heads, window_left, batch_invariant};
  AttentionParams p{
      .q = strided<2>(q),
      .k = strided<3>(page_table ? k : k.unsqueeze(0)),
      .v = strided<3>(page_table ? v : v.unsqueeze(0)),
      .group = FastDiv::by(heads / kv_heads),
      .key_pages = page_table ? checked_key_pages(call, *page_table, kv_indptr, *kv_lens, k)
                              : KeyPages{.indptr = indices(kv_indptr), .is_ragged = true},
      .crews_per_unit = crews_per_unit(call, requests.batch, settings),
      // A hidden key's score is -inf, which a scale of 0 would turn into NaN.
      .score_scale = checked_scale(k_scale, sm_scale * k_factor, 0x1p-80f, kv_heads),
      .value_scale = checked_scale(v_scale, v_factor, 0, kv_heads),
      .soft_cap = float(logits_soft_cap),
      .alibi_slopes = alibi_slopes ? alibi_slopes->as<float>() : nullptr,
      .mask = checked_mask(call, mask, padded_mask),
      .rope = checked_rope(call, rope_theta, rope_scale, q_positions, k_offsets, tokens,
                           Dim("batch", requests.batch), key_dim),
  };

  constexpr int kTicketBytes = 256;
  for (const PlanParams& scheduling : planning(call, requests, settings, plan)) {
    p.requests = scheduling.requests, p.schedule = scheduling.schedule;
    p.output = checked_output(call, out, lse, sinks, scheduling, tokens, heads, value_dim);
    p.output.heads = {p.requests.heads, FastDiv::by(tokens * p.requests.heads.divisor)};
    if (tokens == 0) return;
    p.tickets = scheduling.may_queue ? reinterpret_cast<int*>(call.scratch(kTicketBytes)) : nullptr;
    plan_attend_and_merge(call, scheduling, plan, p);
  }
}
AL_EXPORT(attention);

}  // namespace
}  // namespace aiter_like
