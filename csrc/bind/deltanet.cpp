#include "params/deltanet.h"

#include <algorithm>

#include "host/call.h"
#include "host/numbers.h"

namespace aiter_like {
namespace {

using enum DType;

constexpr int kMostRecurrentTokens = 4;  // about where a chunk, mostly padding, costs as much

// [batch] as [batch, 1].
TensorView with_columns(const TensorView& t) { return t.rank == 1 ? t.unsqueeze(1) : t; }

struct RequestTensors {
  const TensorView& state_indices;
  const OptionalTensor &qo_indptr, &has_state, &num_accepted, &checkpoint_offsets,
      &checkpoint_indices;
};

// `columns` is the most draft tokens that a request may have.
StateBatch state_batch(const Call& call, const RequestTensors& t, Dim tokens, int64_t slots,
                       int64_t columns) {
  const Dim batch("batch", t.state_indices.size(0));
  check(t.state_indices).dtype(kIndexTypes);
  StateBatch all{
      .qo_indptr = indices(t.qo_indptr),
      .slots = strided<2>(with_columns(t.state_indices)),
      .has_state = strided<1>(t.has_state),
      .num_accepted = indices(t.num_accepted),
      .batch = call.count("batch", batch),
      .tokens = call.count("tokens", tokens),
      .columns = call.count("draft tokens", columns),
      .slot_bound = call.bound(t.state_indices, call.count("slots", slots),
                               "holds a slot past the pool, which was neither read nor written"),
  };
  if (t.qo_indptr) {
    check(*t.qo_indptr).shape({Dim("batch + 1", batch + 1)}).dtype(kIndexTypes);
    all.bad_indptr = call.fault(*t.qo_indptr, "falls, or points outside the tokens");
  } else {
    check(t.state_indices)
        .require(batch == tokens, "have a row for each of the ", tokens.size,
                 " tokens unless qo_indptr is given, got ", batch.size);
  }
  if (t.has_state) check(*t.has_state).shape({batch}).dtype({kBool});
  if (t.num_accepted) {
    check(*t.num_accepted).shape({batch}).dtype(kIndexTypes);
    all.bad_drafts = call.fault(
        *t.num_accepted, "is negative, or it or its request's tokens exceed the room for drafts");
  }
  call.require(!t.checkpoint_offsets == !t.checkpoint_indices,
               "checkpoint_offsets and checkpoint_indices must come together");
  if (t.checkpoint_offsets) {
    const TensorView offsets = with_columns(*t.checkpoint_offsets);
    if (t.checkpoint_offsets->rank == 1) check(*t.checkpoint_offsets).shape({batch});
    check(offsets).shape({batch, any("checkpoints")}).dtype(kIndexTypes);
    check(*t.checkpoint_indices).shape_of(*t.checkpoint_offsets).dtype(kIndexTypes);
    all.checkpoint_offsets = strided<2>(offsets);
    all.checkpoint_slots = strided<2>(with_columns(*t.checkpoint_indices));
    all.checkpoints = call.count("checkpoints", offsets.size(1));
    all.checkpoint_bound = call.bound(*t.checkpoint_indices, slots, "holds a slot past the pool");
    all.bad_offset = call.fault(
        offsets, "holds an offset that is not a multiple of 32 within a request without drafts");
  }
  return all;
}

// So few tokens are a step of decodes or drafts, which then takes one launch.
bool is_decode(const StateBatch& all) {
  return !all.qo_indptr || (all.tokens <= int64_t{all.batch} * all.columns && !all.checkpoints);
}

// As many as can be scanned all at once. Two segments gain nothing, since the second must wait.
int most_later_segments(const Call& call, const DeltaRuleParams& p) {
  constexpr int kMost = 15, kLeastTokens = 1024;
  const int blocks = call.stream().compute_units / p.value_heads.divisor;
  const int later = std::min((blocks + kKeyTiles) / (p.value_tiles() + kKeyTiles), kMost);
  return later > 1 && p.requests.tokens >= kLeastTokens ? later : 0;
}

// Makes room for the most prompts and chunks that the batch can have.
void reserve_chunks(const Call& call, DeltaRuleParams& p) {
  const StateBatch& all = p.requests;
  const int prompts = std::min(all.batch, all.tokens / (p.most_recurrent + 1));
  if (prompts == 0) return;
  const int64_t chunks = (all.tokens + int64_t{prompts} * (kChunkTokens - 1)) / kChunkTokens;
  const int64_t items = call.count("chunks * value_heads", chunks * p.value_heads.divisor);
  const int64_t saved_bytes = items * saved_chunk_bytes(p.per_channel);
  const int later = most_later_segments(call, p);
  const int64_t start_bytes = int64_t{later} * p.value_heads.divisor *
                              (p.value_tiles() + kKeyTiles) * kStateRows * kMaxKeyDim *
                              sizeof(float);
  p.saved = call.scratch(saved_bytes + start_bytes + sizeof(ChunkPlan::Counts) +
                         (prompts + later) * sizeof(Prompt) + chunks * sizeof(TokenRange));
  p.segment_starts = reinterpret_cast<float*>(p.saved + saved_bytes);
  p.plan.counts = reinterpret_cast<ChunkPlan::Counts*>(p.saved + saved_bytes + start_bytes);
  p.plan.prompts = reinterpret_cast<Prompt*>(p.plan.counts + 1);
  p.plan.chunks = reinterpret_cast<TokenRange*>(p.plan.prompts + prompts + later);
  p.plan.max_prompts = prompts, p.plan.max_chunks = int(chunks), p.plan.max_later_segments = later;
}

AL_OP(gated_delta_rule, const TensorView& q, const TensorView& k, const TensorView& v,
      const TensorView& g, const TensorView& beta, const TensorView& state,
      const TensorView& state_indices, const TensorView& out, const OptionalTensor& qo_indptr,
      const OptionalTensor& has_state, const OptionalTensor& num_accepted,
      const OptionalTensor& checkpoint_offsets, const OptionalTensor& checkpoint_indices,
      const OptionalTensor& a_log, const OptionalTensor& dt_bias, std::optional<double> lower_bound,
      std::optional<double> scale, bool normalize_qk, bool sigmoid_beta) {
  const auto [tokens, heads, key_dim] = check(q).dims("tokens", "heads", "key_dim");
  check(q).dtype(k16Bit).require(key_dim > 0 && key_dim <= kMaxKeyDim && key_dim % 8 == 0,
                                 "have a key_dim that is a multiple of 8 up to ", kMaxKeyDim,
                                 ", got ", key_dim.size);
  check(q).dense_rows(8);
  check(k).shape_of(q).dtype_of(q).dense_rows(8);
  check(v).shape({tokens, any("value_heads"), any("value_dim")}).dtype_of(q);
  const Dim value_heads("value_heads", v.size(1)), value_dim("value_dim", v.size(2));
  check(v)
      .require(heads > 0 && value_heads % heads == 0, "have a multiple of q's ", heads.size,
               " heads, got ", value_heads.size)
      .require(value_dim % 8 == 0, "have a value_dim that is a multiple of 8, got ", value_dim.size)
      .dense_rows(8);
  check(out).shape_of(v).dtype_of(v).dense_rows(8).writable();
  check(beta).shape({tokens, value_heads}).dtype({kF32, q.dtype});
  check(state).shape({any("slots"), value_heads, value_dim, key_dim});
  check(state).dtype({kF32, kBF16, kF16}).dense_rows(4).writable();

  const bool per_channel = g.rank == 3;
  check(g).dtype({kF32, q.dtype});
  if (per_channel) check(g).shape({tokens, value_heads, key_dim}).dense_rows(16 / g.item_bytes);
  if (!per_channel) check(g).shape({tokens, value_heads});
  call.require(a_log || !(dt_bias || lower_bound), "dt_bias and lower_bound need a_log");
  if (a_log) check(*a_log).shape({value_heads}).dtype({kF32, q.dtype});
  if (dt_bias) {
    check(*dt_bias).dtype({kF32, q.dtype});
    if (per_channel) check(*dt_bias).shape({value_heads, key_dim}).dense_rows(4);
    if (!per_channel) check(*dt_bias).shape({value_heads});
  }
  if (lower_bound) {
    call.require(is_scale(float(-*lower_bound)), "lower_bound must be negative and finite, got ",
                 *lower_bound);
  }

  if (num_accepted)
    check(state_indices).dims("batch", "draft_tokens"), check(state_indices).at_least(1, 1);
  if (!num_accepted) check(state_indices).dims("batch");
  for (const TensorView* t : {&q, &k, &v, &g, &out}) {
    check(*t).require(tokens <= 1 || t->stride(0) * t->item_bytes <= kMaxTokenStride,
                      "have its tokens at most ", kMaxTokenStride, " bytes apart");
  }
  const Strided<1> stand_in{g.data, {0}, g.dtype};
  DeltaRuleParams p{
      .requests = state_batch(call,
                              {state_indices, qo_indptr, has_state, num_accepted,
                               checkpoint_offsets, checkpoint_indices},
                              tokens, state.size(0), with_columns(state_indices).size(1)),
      .q = strided<2>(q),
      .k = strided<2>(k),
      .v = strided<2>(v),
      .out = strided<2>(out),
      .g = strided<2>(g),
      .beta = strided<2>(beta),
      .a_log = a_log ? strided<1>(*a_log) : stand_in,
      .bias = dt_bias ? strided<1>(*dt_bias) : stand_in,
      .state = strided<3>(state),
      .value_heads = FastDiv::by(value_heads),
      .group = FastDiv::by(value_heads / heads),
      .key_dim = int(key_dim),
      .value_dim = call.count("value_dim", value_dim),
      .scale = positive(call, "scale", scale.value_or(1 / std::sqrt(double(key_dim.size)))),
      .lower_bound = float(lower_bound.value_or(0)),
      .per_channel = per_channel,
      .normalize_qk = normalize_qk,
      .sigmoid_beta = sigmoid_beta,
      .has_a_log = bool(a_log),
      .has_bias = bool(dt_bias),
  };
  if (out.numel() == 0) return;
  const StateBatch& all = p.requests;
  call.count("batch * value_heads * value_dim / 8", (all.batch + 2) * value_heads * value_dim / 8);
  p.most_recurrent = is_decode(all) ? all.tokens : kMostRecurrentTokens;
  reserve_chunks(call, p);
  with_16bit_type(q.dtype, [&]<class X>(X) { launch_delta_rule<X>(p, call.stream()); });
}

AL_OP(causal_conv1d, const TensorView& x, const TensorView& weight, const TensorView& state,
      const TensorView& state_indices, const TensorView& out, const OptionalTensor& qo_indptr,
      const OptionalTensor& has_state, const OptionalTensor& num_accepted,
      const OptionalTensor& checkpoint_offsets, const OptionalTensor& checkpoint_indices,
      const OptionalTensor& bias, bool has_silu) {
  const auto [tokens, channels] = check(x).dims("tokens", "channels");
  check(x).dtype(k16Bit).require(channels % 4 == 0, "have a multiple of 4 channels, got ",
                                 channels.size);
  check(x).dense_rows(4);
  check(out).shape_of(x).dtype_of(x).dense_rows(4).writable();
  check(weight).shape({channels, any("width")}).dtype({kF32, x.dtype});
  const int64_t width = weight.size(1);
  check(weight)
      .require(width >= 2 && width <= kMaxConvWidth, "be 2 to ", kMaxConvWidth, " wide, got ",
               width)
      .dense_rows(width == kMaxConvWidth ? kMaxConvWidth : 1);
  if (bias) check(*bias).shape({channels}).dtype({kF32, x.dtype}).dense_rows(4);
  check(state).shape({any("slots"), channels, any("columns")}).dtype({kF32, x.dtype});
  check(state).at_least(2, Dim("width - 1", width - 1)).writable();
  check(state_indices).dims("batch");
  ConvParams p{
      .requests = state_batch(call,
                              {state_indices, qo_indptr, has_state, num_accepted,
                               checkpoint_offsets, checkpoint_indices},
                              tokens, state.size(0), state.size(2) - width + 2),
      .x = strided<1>(x),
      .out = strided<1>(out),
      .weight = strided<1>(weight),
      .bias = strided<1>(bias),
      .state = strided<3>(state),
      .channels = call.count("channels", channels),
      .width = int(width),
      .has_silu = has_silu,
      .is_state_by_column = has_dense_rows(transposed(state, 1, 2), 4),
  };
  p.is_decode = is_decode(p.requests);
  if (out.numel() > 0) launch(p, call.stream());
}

AL_OP(gated_rmsnorm, const TensorView& input, const TensorView& gate, const TensorView& weight,
      const TensorView& out, double eps, bool is_silu) {
  if (input.rank != 3) check(input).shape({any("tokens"), any("width")});
  const Dim width("width", input.size(-1));
  check(input).dtype(k16Bit).require(width > 0 && width <= kMaxGatedNormWidth && width % 8 == 0,
                                     "have a width that is a multiple of 8 up to ",
                                     kMaxGatedNormWidth, ", got ", width.size);
  for (const TensorView* t : {&input, &gate, &out})
    check(*t).shape_of(input).dtype_of(input).dense_rows(8);
  check(out).writable();
  check(weight).shape({width}).dtype({kF32, input.dtype}).dense_rows(16 / weight.item_bytes);
  const TensorView rows = with_head_axis(input);
  launch(GatedNormParams{.x = strided<2>(rows),
                         .gate = strided<2>(with_head_axis(gate)),
                         .out = strided<2>(with_head_axis(out)),
                         .weight = strided<1>(weight),
                         .heads = FastDiv::by(rows.size(1)),
                         .rows = call.count("tokens * heads", rows.size(0) * rows.size(1)),
                         .width = int(width),
                         .eps = not_negative(call, "eps", eps),
                         .is_silu = is_silu},
         call.stream());
}

}  // namespace
}  // namespace aiter_like
