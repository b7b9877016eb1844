// RoPE fused with the norms before it and the cache write after it.
#include "host/norm_rope.h"

namespace aiter_like {
namespace {

AL_OP(fused_qk_norm_rope_and_cache, const TensorView& q, const TensorView& k,
      const OptionalTensor& v, const OptionalTensor& key_cache, const OptionalTensor& value_cache,
      const OptionalTensor& slot_mapping, const TensorView& positions,
      const TensorView& cos_sin_cache, const OptionalTensor& q_weight,
      const OptionalTensor& k_weight, double eps, bool v_norm, bool is_neox, int64_t time_pairs,
      int64_t height_pairs, int64_t width_pairs, bool mrope_interleaved,
      std::string_view kv_cache_dtype, bool bytes_are_fnuz, const OptionalTensor& k_scale,
      const OptionalTensor& v_scale, const OptionalTensor& q_out, const OptionalTensor& k_out,
      const OptionalTensor& q_out_fp8, const OptionalTensor& q_scale) {
  const auto [tokens, heads, head_dim] = check(q).dims("tokens", "heads", "head_dim");
  check(q).dtype(k16Bit);
  check(k).shape({tokens, any("kv_heads"), head_dim});
  const Dim kv_heads("kv_heads", k.size(1));
  NormRopeParts parts(call, q.dtype, tokens, positions, cos_sin_cache, is_neox,
                      {time_pairs, height_pairs, width_pairs, mrope_interleaved}, eps);
  auto& queries = parts.add(q, q_out, q_weight, true);
  auto& keys = parts.add(k, k_out, k_weight, true);
  call.require(q_out_fp8 || !q_scale, "q_scale needs q_out_fp8");
  if (q_out_fp8) {
    check(*q_out_fp8).shape_of(q).dtype(kFp8Types);
    parts.store(queries, *q_out_fp8, head_scales(call, q_scale, kv_heads));
    if (q_scale && q_scale->numel() != 1) {
      check(q).require(kv_heads > 0 && heads % kv_heads == 0, "have a multiple of ", kv_heads,
                       " heads for a q_scale of that size, got ", heads.size);
      queries.scale_heads = FastDiv::by(heads / kv_heads);
    }
  }
  call.require(!key_cache == !value_cache && !key_cache == !slot_mapping && (v || !key_cache),
               "key_cache, value_cache and slot_mapping must come together, and with v");
  if (key_cache) {
    const CacheDType stored(call, kv_cache_dtype, bytes_are_fnuz);
    check(*v).shape({tokens, kv_heads, any("v_dim")});
    check(*key_cache).shape({any("pages"), any("page_size"), kv_heads, head_dim});
    check(*value_cache)
        .shape({Dim("pages", key_cache->size(0)), Dim("page_size", key_cache->size(1)), kv_heads,
                Dim("v_dim", v->size(2))})
        .dtype_of(*key_cache);
    auto& values = parts.add(*v, {}, {}, false);
    values.has_norm = v_norm;
    parts.store(keys, stored.of(*key_cache, k), stored.scale(k_scale, kv_heads));
    parts.store(values, stored.of(*value_cache, *v), stored.scale(v_scale, kv_heads));
    parts.set_slots(*slot_mapping, *key_cache);
  }
  parts.launch();
}

AL_OP(fused_mla_norm_rope_and_cache, const TensorView& q_pe, const TensorView& kv_c,
      const TensorView& k_pe, const OptionalTensor& kv_cache, const OptionalTensor& slot_mapping,
      const TensorView& positions, const TensorView& cos_sin_cache, const OptionalTensor& kv_weight,
      double eps, bool is_neox, std::string_view kv_cache_dtype, bool bytes_are_fnuz,
      const OptionalTensor& scale) {
  const auto [tokens, heads, rope_dim] = check(q_pe).dims("tokens", "heads", "rope_dim");
  check(q_pe).dtype(k16Bit);
  const TensorView latent = with_head_axis(kv_c), key = with_head_axis(k_pe);
  check(latent).shape({tokens, 1, any("latent_dim")});
  check(key).shape({tokens, 1, rope_dim});
  check(cos_sin_cache).shape({any("max_positions"), rope_dim});
  NormRopeParts parts(call, q_pe.dtype, tokens, positions, cos_sin_cache, is_neox, {}, eps);
  parts.add(q_pe, q_pe, {}, true);
  auto& latents =
      parts.add(latent, kv_weight ? OptionalTensor(latent) : std::nullopt, kv_weight, false);
  auto& keys = parts.add(key, key, {}, true);
  call.require(!kv_cache == !slot_mapping, "kv_cache and slot_mapping must come together");
  if (kv_cache) {
    const CacheDType stored(call, kv_cache_dtype, bytes_are_fnuz);
    const int64_t latent_dim = latent.size(2);
    check(*kv_cache)
        .shape({any("pages"), any("page_size"), Dim("latent_dim+rope_dim", latent_dim + rope_dim)})
        .dense_rows()
        .writable();
    const TensorView cache = stored.of(*kv_cache, kv_c).unsqueeze(2);
    parts.store(latents, columns(cache, 0, latent_dim), stored.scale(scale, 1));
    parts.store(keys, columns(cache, latent_dim, rope_dim), latents.scale);
    parts.set_slots(*slot_mapping, cache);
  }
  parts.launch();
}

}  // namespace
}  // namespace aiter_like
