#include "params/attention.h"

#include <cmath>

#include "host/masks.h"
#include "host/numbers.h"

namespace aiter_like {
namespace {

using enum DType;

// What a schedule depends on, besides the requests' lengths.
struct Settings {
  int64_t heads, kv_heads, max_query_len;
  bool batch_invariant;
  bool has_lists = false, has_lists_for_heads = false;
};

// The arguments that give each query its range of keys.
struct RangeArguments {
  const OptionalTensor& causal;
  int64_t window_left, window_right, chunk_size;
  const OptionalTensor& bidirectional;
};

void add_ranges(const Call& call, Requests& all, const RangeArguments& a) {
  set_window(call, all, a.window_left, a.window_right);
  call.require(a.chunk_size >= 0, "chunk_size must be at least 0, got ", a.chunk_size);
  if (a.chunk_size) all.chunk = FastDiv::by(std::min<int64_t>(a.chunk_size, kMaxKeys));
  const Dim batch("batch", all.batch);
  if (a.causal) check(*a.causal).shape({batch}).dtype({kBool, kU8, kI32, kI64});
  all.causal = strided<1>(a.causal);
  if (!a.bidirectional) return;
  check(*a.bidirectional).shape({batch, any("ranges"), 2}).dtype(kIndexTypes);
  all.bidirectional = strided<3>(*a.bidirectional);
  all.ranges = call.count("the ranges", a.bidirectional->size(1));
}

// A decode tile has as many split-KV warps as it can while each KV head of each request may have a
// tile in progress.
int tiles_per_sm(const Call& call, int64_t batch, const Settings& s) {
  const AttentionVariant built = attention_variant();
  int tiles = built.has_split_kv_warps ? 1 : built.decode_waves;
  while (tiles < built.decode_waves && tiles * call.stream().compute_units < batch * s.kv_heads)
    tiles *= 2;
  return tiles;
}

Requests in_sets(Requests requests, const Settings& s, int group_ctas) {
  requests.heads = FastDiv::by(group_ctas * (s.heads / s.kv_heads));
  requests.head_sets = s.kv_heads / group_ctas;
  return requests;
}

PlanParams decode_plan(const Call& call, BumpAllocator& memory, const Requests& requests,
                       const Settings& s, int rows) {
  constexpr int kMaxGroupCtas = 8;
  int size = s.has_lists_for_heads ? 1 : kMaxGroupCtas;
  while (s.kv_heads % size) --size;
  const int tiles = tiles_per_sm(call, requests.batch, s);
  const int groups = std::clamp(call.stream().compute_units * tiles / size, 1, kMaxCtaGroups);
  const ScheduleShape shape{rows, kDecodeKeys, size, groups, true};
  PlanParams plan = allocate_plan(memory, in_sets(requests, s, size), shape, false);
  plan.may_idle = tiles == 1 && attention_variant().has_split_kv_warps;
  return plan;
}

PlanParams prefill_plan(const Call& call, BumpAllocator& memory, const Requests& requests,
                        const Settings& s) {
  constexpr int kLog2Segment = 11;  // not measured
  const AttentionVariant built = attention_variant();
  ScheduleShape shape{built.prefill_rows, kPrefillKeys, 1,
                      std::min(call.stream().compute_units, kMaxCtaGroups)};
  if (s.batch_invariant && !s.has_lists) allow_segments(shape, kLog2Segment, built.value_dim);
  PlanParams plan = allocate_plan(memory, in_sets(requests, s, 1), shape, s.batch_invariant);
  plan.may_be_dynamic = true;
  return plan;
}

// Each request that fits in a decode tile takes one, and the others take prefill tiles. Only the
// device knows which is which, so a batch that may hold both has two schedules. Unless the caller
// says that it does, a batch of a few rows is not worth the launches of a second one.
Plans planning(const Call& call, BumpAllocator& memory, const Requests& requests,
               const Settings& s) {
  call.require(s.max_query_len >= 0, "max_query_len must be at least 0, got ", s.max_query_len);
  call.count("batch * kv_heads", (requests.batch + 2) * s.kv_heads + requests.tokens * s.heads);
  const int group = s.heads / s.kv_heads, batch = std::max(requests.batch, 1);
  const int few = kDecodeRows / group, mean = std::max(ceil_div(requests.tokens, batch), 1);
  const int longest = std::max<int>(
      mean, std::min<int64_t>(s.max_query_len, requests.qo_indptr ? requests.tokens : 1));
  constexpr int kFewRows = 256;
  if (few == 0 || s.batch_invariant || (batch == 1 && mean > few))
    return {{prefill_plan(call, memory, requests, s)}};
  if (longest <= few &&
      (s.max_query_len || mean == 1 || batch == 1 || requests.tokens * group <= kFewRows))
    return {{decode_plan(call, memory, requests, s, longest * group)}};
  return Plans::by_request(
      requests, few,
      [&](const Requests& some) { return decode_plan(call, memory, some, s, few * group); },
      [&](const Requests& some) { return prefill_plan(call, memory, some, s); });
}

Plans planning(const Call& call, const TensorView& schedule, const Requests& requests,
               const Settings& s) {
  return BumpAllocator::lay_out(
      call, schedule, [&](BumpAllocator& memory) { return planning(call, memory, requests, s); });
}

AL_OP(plan_gqa_attention, const TensorView& kv_lens, const OptionalTensor& qo_indptr,
      int64_t num_tokens, int64_t num_heads, int64_t num_kv_heads, bool is_causal,
      const OptionalTensor& causal, int64_t window_left, int64_t window_right, int64_t chunk_size,
      const OptionalTensor& bidirectional_ranges, int64_t max_query_len, bool batch_invariant,
      const TensorView& schedule) {
  Requests requests = checked_requests(call, kv_lens, qo_indptr, Dim("num_tokens", num_tokens),
                                       num_heads, is_causal);
  add_ranges(call, requests, {causal, window_left, window_right, chunk_size, bidirectional_ranges});
  for (const PlanParams& plan : planning(call, schedule, requests,
                                         {num_heads, num_kv_heads, max_query_len, batch_invariant}))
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
                        const MaskDims& dims) {
  HeadScale scale{float(constant)};
  Strided<2>* next = scale.values;
  for (const OptionalTensor* tensor : tensors) {
    if (!*tensor) continue;
    const TensorView& values = **tensor;
    check(values).dtype({kF32});
    if (values.numel() != 1) {
      values.rank == 2 ? check(values).shape({dims.batch, dims.kv_heads})
                       : check(values).shape({dims.kv_heads});
    }
    *next++ = broadcast_matrix(values);
  }
  return scale;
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
  const AttentionVariant built = attention_variant();
  return (p.tile_counter ? kPrefill : kDecode) | feature(kRagged, p.page_table.is_ragged) |
         feature(kWindow, p.requests.window_left >= 0 || p.requests.window_right > 0) |
         feature(kCustomMask, p.lists.words || p.tree.columns || p.requests.has_custom_ranges()) |
         feature(kNarrowHeads, p.key_dim < built.key_dim || p.output.width < built.value_dim) |
         feature(kInvariant, p.is_invariant) |
         feature(p.soft_cap > kModestSoftCap ? kLargeSoftCap : kSoftCap, p.soft_cap > 0) |
         feature(kBias, p.alibi.slopes || p.bias) |
         (p.k.dtype == kE2M1x2 ? kNvfp4Rows : format_feature(p.k.dtype)) |
         feature(kRowScales, p.k_scales.dtype == kF32) | feature(kUnrotatedRows, p.rope.is_given) |
         feature(kFp8Queries, is_fp8(p.q.dtype));
}

// In elements.
int64_t width_of(const TensorView& cache) {
  return cache.size(-1) * (cache.dtype == kE2M1x2 ? 2 : 1);
}

// Checks the rows of keys or values, and returns their scales, if any.
Strided<3> checked_rows(const TensorView& cache, int most, const OptionalTensor& scales,
                        const char* name) {
  const bool is_nvfp4 = cache.dtype == kE2M1x2;
  const int64_t width = width_of(cache);
  const int step = is_nvfp4 ? 64 : is_fp8(cache.dtype) ? 16 : 8;
  check(cache).require(width > 0 && width <= most && width % step == 0,
                       "have heads of a multiple of ", step, " up to ", most, ", got ", width);
  check(cache).require(scales || !is_nvfp4, "come with ", name, ", since it is float4");
  check(cache).dense_rows(scales && !is_nvfp4 ? 4 : 16 / cache.item_bytes);
  if (!scales) return {};
  check(cache).require(cache.item_bytes == 1, "be fp8 or float4 if ", name, " is given, got ",
                       cache.dtype);
  const Dim groups("groups", is_nvfp4 ? width / 16 : 1);
  cache.rank == 4 ? check(*scales).shape({cache.size(0), cache.size(1), cache.size(2), groups})
                  : check(*scales).shape({cache.size(0), cache.size(1), groups});
  check(*scales).dtype({is_nvfp4 ? kE4M3 : kF32}).dense_rows(4 / scales->item_bytes);
  return strided<3>(cache.rank == 4 ? *scales : scales->unsqueeze(0));
}

// It has either `page_table`, `kv_lens` and the caches, or the ragged `k` and `v`.
AL_OP(attention, const TensorView& q, const OptionalTensor& k_cache, const OptionalTensor& v_cache,
      const OptionalTensor& k, const OptionalTensor& v, const OptionalTensor& page_table,
      const OptionalTensor& kv_lens, const OptionalTensor& qo_indptr,
      const OptionalTensor& kv_indptr, double sm_scale, bool is_causal,
      const OptionalTensor& causal, int64_t window_left, int64_t window_right, int64_t chunk_size,
      const OptionalTensor& bidirectional_ranges, const OptionalTensor& tree_mask,
      const OptionalTensor& mask, bool padded_mask, const OptionalTensor& block_indices,
      int64_t block_queries, int64_t block_keys, double logits_soft_cap,
      const OptionalTensor& alibi_slopes, bool symmetric_alibi, const OptionalTensor& bias,
      std::optional<double> rope_theta, double rope_scale, const OptionalTensor& q_positions,
      const OptionalTensor& k_offsets, const OptionalTensor& q_scale, double q_factor,
      const OptionalTensor& k_scale, double k_factor, const OptionalTensor& v_scale,
      double v_factor, const OptionalTensor& k_group_scale, const OptionalTensor& v_group_scale,
      const OptionalTensor& out_scale, double out_factor, const OptionalTensor& sinks,
      int64_t max_query_len, bool batch_invariant, const OptionalTensor& plan,
      const TensorView& out, const OptionalTensor& lse) {
  const TensorView &keys = (page_table ? k_cache : k).value(),
                   &values = (page_table ? v_cache : v).value();
  const AttentionVariant built = attention_variant();
  const auto [tokens, heads, key_dim] = check(q).dims("tokens", "heads", "head_dim");
  const Dim value_dim("value_dim", width_of(values));
  const Dim stored_dim = keys.dtype == kE2M1x2 ? Dim("head_dim/2", key_dim / 2) : key_dim;
  check(q).dtype({built.dtype, kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz});
  if (page_table) {
    const auto [pages, page_size, kv_heads, _] =
        check(keys).dims("pages", "page_size", "kv_heads", "head_dim");
    check(keys).shape({pages, page_size, kv_heads, stored_dim});
    check(values).shape({pages, page_size, kv_heads, any("value_dim")});
  } else {
    const auto [rows, kv_heads, _] = check(keys).dims("keys", "kv_heads", "head_dim");
    check(keys).shape({rows, kv_heads, stored_dim});
    check(values).shape({rows, kv_heads, any("value_dim")});
  }
  is_fp8(q.dtype) ? check(keys).dtype_of(q)
                  : check(keys).dtype({q.dtype, kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz, kE2M1x2});
  check(values).dtype_of(keys);
  AttentionParams p{};
  p.k_scales = checked_rows(keys, built.key_dim, k_group_scale, "k_group_scale");
  p.v_scales = checked_rows(values, built.value_dim, v_group_scale, "v_group_scale");
  call.require(!k_group_scale == !v_group_scale,
               "k_group_scale and v_group_scale must be given together");
  call.require(!k_group_scale || !rope_theta, "rope must not be given with k_group_scale");
  check(q).dense_rows(16 / q.item_bytes);
  is_fp8(keys.dtype) ? check(out).dtype({built.dtype, keys.dtype}) : check(out).dtype_of(q);
  check(out).require(is_fp8(out.dtype) || (!out_scale && out_factor == 1),
                     "be fp8 if out_scale is given, got ", out.dtype);
  if (out_scale) check(*out_scale).one_element().dtype({kF32});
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
  call.require(!mask || !block_indices, "mask and block_indices must not both be given");

  Requests requests =
      page_table ? checked_requests(call, kv_lens.value(), qo_indptr, tokens, heads, is_causal)
                 : checked_ragged_requests(call, kv_indptr.value(), qo_indptr.value(), tokens,
                                           heads, call.count("keys", keys.size(0)), is_causal);
  add_ranges(call, requests, {causal, window_left, window_right, chunk_size, bidirectional_ranges});
  const MaskDims dims{{"batch", requests.batch}, tokens, heads, kv_heads};
  std::vector<ListRunsParams> lists;  // for each schedule
  if (mask) lists.assign(2, checked_mask(call, *mask, padded_mask, dims));
  if (block_indices)
    lists.assign(2, checked_blocks(call, *block_indices, block_queries, block_keys, dims));
  const Settings settings{heads,          kv_heads,
                          max_query_len,  batch_invariant,
                          !lists.empty(), !lists.empty() && tells_heads_apart(lists[0])};

  p.group = FastDiv::by(heads / kv_heads);
  p.page_table = page_table ? checked_page_table(call, *page_table, kv_indptr, *kv_lens, keys)
                            : ragged_table(*kv_indptr, keys);
  p.soft_cap = logits_soft_cap, p.is_invariant = batch_invariant;
  p.q = strided<2>(q), p.key_dim = key_dim;
  p.k = strided<3>(page_table ? keys : keys.unsqueeze(0));
  p.v = strided<3>(page_table ? values : values.unsqueeze(0));
  p.tiles_per_sm = tiles_per_sm(call, requests.batch, settings);
  p.score_scale = checked_scale(score_factor, {&q_scale, &k_scale}, dims);
  p.value_scale = checked_scale(v_factor, {&v_scale}, dims);
  if (tree_mask) p.tree = checked_tree(*tree_mask, dims);
  if (alibi_slopes) p.alibi = checked_alibi(*alibi_slopes, symmetric_alibi, dims);
  if (bias) p.bias = checked_bias(call, *bias, dims, built.dtype);
  p.rope = checked_rope(call, rope_theta, rope_scale, q_positions, k_offsets, tokens, dims.batch,
                        key_dim);
  const ScaleTensors scales = scale_tensors(call, {&q_scale, &k_scale, &v_scale, &out_scale});
  AttentionOutput output = checked_output(out, lse, sinks, tokens, heads, value_dim);
  output.partial_dtype = built.dtype, output.out_factor = 1 / out_factor;
  output.out_scale = out_scale ? out_scale->as<float>() : nullptr;

  // Lists change how long each work tile takes, so no earlier plan suits them.
  static const OptionalTensor kNoPlan;
  const OptionalTensor& given = lists.empty() ? plan : kNoPlan;
  Plans plans;
  AttentionOutput outputs[2];
  if (given) plans = planning(call, *given, requests, settings);
  int* const counter = BumpAllocator::lay_out(call, {}, [&](BumpAllocator& memory) {
    if (!given) plans = planning(call, memory, requests, settings);
    const int64_t most_keys = int64_t{p.page_table.entries} * p.page_table.page_size.divisor;
    for (int i = 0; i < plans.count; ++i) {
      outputs[i] = with_partials(memory, output, plans.each[i]);
      if (!lists.empty()) allocate_lists(call, memory, lists[i], plans.each[i], p.group, most_keys);
    }
    return plans.each[plans.count - 1].may_be_dynamic ? memory.take<int>(1) : nullptr;
  });
  p.is_counter_zero = plans.count > 1;
  for (int i = 0; i < plans.count && tokens > 0; ++i) {
    const PlanParams& scheduling = plans.each[i];
    p.requests = scheduling.requests, p.schedule = scheduling.schedule, p.output = outputs[i];
    p.output.heads = {p.requests.heads, FastDiv::by(tokens * p.requests.heads.divisor)};
    p.tile_counter = scheduling.may_be_dynamic ? counter : nullptr;
    if (!lists.empty()) p.lists = lists[i].lists, launch(lists[i], call.stream());
    p.features = features_of(p);
    plan_attend_and_merge(call, scheduling, given, p, scales, {},
                          p.tile_counter ? nullptr : counter);
  }
}

}  // namespace
}  // namespace aiter_like
