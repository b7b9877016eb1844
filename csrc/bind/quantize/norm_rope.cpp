// DeepSeek-V4's two fused ops.
#include "host/parts.h"
#include "params/quantize.h"

namespace aiter_like {
namespace {

using enum DType;
using Side = NormRopeQuantParams::Side;

constexpr int kChunk = 8, kRopeChunk = 4;  // elements per access, which rows must be aligned to

// The head's size and the rotary part's, from [tokens, heads, head_dim] and the table of cosines.
std::array<Dim, 2> sizes_of(const TensorView& x, const TensorView& cos) {
  const Dim head_dim = check(x).dims("tokens", "heads", "head_dim")[2];
  const int64_t pairs = check(cos).dims("max_positions", "rope_dim/2")[1];
  check(x).dtype(k16Bit).require(head_dim % 64 == 0 && head_dim >= 128 && head_dim <= kV4HeadDim,
                                 "have a head_dim that is a multiple of 64 from 128 to 512, got ",
                                 head_dim.size);
  check(cos).require(pairs == 32 || (pairs == 64 && head_dim > 128 && head_dim < kV4HeadDim),
                     "be 32 wide, or 64 for a head_dim from 192 to 448, got ", pairs, " for ",
                     head_dim);
  return {head_dim, Dim("rope_dim", 2 * pairs)};
}

// `out` and `rope_out` are [pages, page_size, heads, ...], with their shapes checked.
Side side(const Call& call, const TensorView& input, int64_t tokens, const OptionalTensor& weight,
          const TensorView& out, const TensorView& rope_out, int64_t group_size) {
  check(input).dense_rows(kChunk);
  if (weight)
    check(*weight).shape({Dim("head_dim", input.size(2))}).dtype_of(input).dense_rows(kChunk);
  check(out).dense_rows(kChunk).writable();
  check(rope_out).dtype_of(input).dense_rows(kRopeChunk).writable();
  call.require(group_size == 32 || group_size == 64, "quant_group_size must be 32 or 64, got ",
               group_size);
  return {strided<2>(input),
          weight ? weight->data : nullptr,
          strided<3>(out),
          strided<3>(rope_out),
          FastDiv::by(input.size(1)),
          call.count("tokens * heads", tokens * input.size(1)),
          group_size == 32 ? 5 : 6};
}

NormRopeQuantParams common(const Call& call, const TensorView& x, const TensorView& positions,
                           const TensorView& cos, const TensorView& sin, double eps, bool is_neox,
                           std::string_view scale_dtype) {
  check(positions).shape({Dim("tokens", x.size(0))}).dtype(kIndexTypes);
  call.require(scale_dtype == "e8m0", "scale_dtype must be 'e8m0', got '", scale_dtype, "'");
  const RotaryTables rope =
      rotary_tables(call, positions, cos, sin, x.dtype, 2 * cos.size(1), kRopeChunk, is_neox);
  check(cos).at_least(0, 1);  // rows with nothing to do read position 0
  return {.dtype = x.dtype,
          .positions = indices(positions),
          .rope = rope,
          .eps = not_negative(call, "eps", eps),
          .head_dim = int(x.size(2))};
}

void fused_qk_norm_rope_group_quant(const Call& call, const TensorView& q, const TensorView& kv,
                                    const TensorView& k_weight, const OptionalTensor& q_weight,
                                    const TensorView& positions, const TensorView& cos_cache,
                                    const TensorView& sin_cache, const TensorView& q_out,
                                    const OptionalTensor& q_rope_out, const TensorView& k_out,
                                    const TensorView& k_rope_out, double eps, bool is_neox,
                                    int64_t quant_group_size, std::string_view scale_dtype) {
  const auto [head_dim, rope_dim] = sizes_of(q, cos_cache);
  const Dim tokens("tokens", q.size(0));
  const TensorView keys = with_head_axis(kv);
  check(keys).shape({tokens, any("kv_heads"), head_dim}).dtype_of(q);
  check(q_out).shape_of(q).dtype({q.dtype, kE4M3, kE4M3Fnuz}).dense_rows();
  call.require(is_fp8(q_out.dtype) == q_rope_out.has_value(),
               "q_rope_buff must be given exactly if the queries are fp8");
  const TensorView q_rope = q_rope_out.value_or(columns(q_out, head_dim - rope_dim, rope_dim));
  check(q_rope).shape({tokens, Dim("heads", q.size(1)), rope_dim});
  const TensorView k_quantized = with_head_axis(k_out), k_rope = with_head_axis(k_rope_out);
  const Dim kv_heads("kv_heads", keys.size(1));
  check(k_quantized).shape({tokens, kv_heads, head_dim}).dtype({kE4M3, kE4M3Fnuz});
  check(k_rope).shape({tokens, kv_heads, rope_dim});

  NormRopeQuantParams p =
      common(call, q, positions, cos_cache, sin_cache, eps, is_neox, scale_dtype);
  p.sides[0] =
      side(call, keys, tokens, k_weight, k_quantized.unsqueeze(1), k_rope.unsqueeze(1), 64);
  p.sides[1] =
      side(call, q, tokens, q_weight, q_out.unsqueeze(1), q_rope.unsqueeze(1), quant_group_size);
  launch(p, call.stream());
}
AL_EXPORT(fused_qk_norm_rope_group_quant);

void fused_kv_norm_rope_group_quant(const Call& call, const TensorView& kv,
                                    const TensorView& kv_weight, const TensorView& positions,
                                    const TensorView& slot_mapping, const TensorView& cos_cache,
                                    const TensorView& sin_cache, double eps,
                                    const TensorView& cache, const TensorView& rope_cache,
                                    bool is_neox, int64_t quant_group_size,
                                    std::string_view scale_dtype) {
  const TensorView keys = with_head_axis(kv);
  const auto [head_dim, rope_dim] = sizes_of(keys, cos_cache);
  check(keys).shape({any("tokens"), 1, head_dim});
  const Dim tokens("tokens", keys.size(0));
  check(cache).shape({any("pages"), any("page_size"), head_dim}).dtype({kE4M3, kE4M3Fnuz});
  check(rope_cache).shape({Dim("pages", cache.size(0)), Dim("page_size", cache.size(1)), rope_dim});

  NormRopeQuantParams p =
      common(call, keys, positions, cos_cache, sin_cache, eps, is_neox, scale_dtype);
  p.paged = leading_slots(call, slot_mapping, cache, tokens);
  p.sides[0] = side(call, keys, slot_mapping.size(0), kv_weight, cache.unsqueeze(2),
                    rope_cache.unsqueeze(2), quant_group_size);
  launch(p, call.stream());
}
AL_EXPORT(fused_kv_norm_rope_group_quant);

}  // namespace
}  // namespace aiter_like
