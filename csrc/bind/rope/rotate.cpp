#include "params/rope.h"

#include <cmath>

#include "host/norm_rope.h"

namespace aiter_like {
namespace {

using enum DType;

// Rotates the first or the last `rotary_dim` channels of x. Without `out` that is in place.
void add_rotated(PartList& parts, const TensorView& x, const OptionalTensor& out,
                 int64_t rotary_dim, bool is_neox, bool are_last = false) {
  const int64_t rest = x.size(2) - rotary_dim;
  const int64_t start = are_last ? rest : 0, rest_start = are_last ? 0 : rotary_dim;
  parts.add(columns(x, start, rotary_dim), columns(out.value_or(x), start, rotary_dim),
            {rotation(is_neox)});
  if (out && out->data != x.data)
    parts.add(columns(x, rest_start, rest), columns(*out, rest_start, rest), {});
}

void check_out(const OptionalTensor& out, const TensorView& x) {
  if (out) check(*out).shape_of(x).dtype_of(x);
}

// `positions` is per token, or with `indptr` per request. An old_context_len of 0 gives plain RoPE.
void apply_rope(const Call& call, const TensorView& q, const TensorView& k,
                const OptionalTensor& q_out, const OptionalTensor& k_out,
                const OptionalTensor& indptr, const TensorView& positions,
                std::optional<int64_t> maybe_rotary_dim, bool interleave, double rope_scale,
                double rope_theta, double low_freq_factor, double high_freq_factor,
                double old_context_len) {
  const auto [tokens, heads, head_dim] = check(q).dims("tokens", "heads", "head_dim");
  check(q).dtype(k16Bit).dense_rows();
  check(k).shape({tokens, any("kv_heads"), head_dim}).dtype_of(q).dense_rows();
  check_out(q_out, q);
  check_out(k_out, k);
  if (indptr) check(*indptr).shape({any("batch+1")}).dtype(kIndexTypes).at_least(0, 1);
  check(positions).shape({indptr ? Dim("batch", indptr->size(0) - 1) : tokens}).dtype(kIndexTypes);
  const int64_t dim = maybe_rotary_dim.value_or(head_dim);
  call.require(dim > 0 && dim % 2 == 0 && dim <= head_dim,
               "rotary_dim must be even, positive and at most ", head_dim, ", got ", dim);
  positive(call, "rope_scale", rope_scale);
  positive(call, "rope_theta", rope_theta);
  not_negative(call, "low_freq_factor", low_freq_factor);
  not_negative(call, "high_freq_factor", high_freq_factor);
  not_negative(call, "old_context_len", old_context_len);
  const double band = high_freq_factor - low_freq_factor;
  call.require(band > 0, "high_freq_factor must exceed low_freq_factor=", low_freq_factor, ", got ",
               high_freq_factor);

  ComputedRopeParams p{};
  p.positions = indices(positions);
  p.indptr = indices(indptr);
  p.batch = call.count("batch", positions.size(0));
  if (indptr) p.rows = rows_of(call, *indptr, tokens);
  const double log2_ratio = -std::log2(rope_theta) * 2 / dim;
  p.frequencies = {log2_ratio, std::exp2(log2_ratio), 1 / rope_scale, old_context_len / band,
                   -low_freq_factor / band};
  PartList parts(call, p, tokens);
  add_rotated(parts, q, q_out, dim, !interleave);
  add_rotated(parts, k, k_out, dim, !interleave);
  launch(p, call.stream());
}
AL_EXPORT(apply_rope);

void launch_with_tables(const Call& call, TableRopeParams& p, Dim tokens,
                        const TensorView& positions, const TensorView& cos, const TensorView& sin,
                        DType dtype, int64_t rope_dim, bool is_neox) {
  check(positions).shape({tokens}).dtype(kIndexTypes);
  p.positions = indices(positions);
  p.rope = rotary_tables(call, positions, cos, sin, dtype, rope_dim, 1, is_neox);
  p.is_aligned &= has_dense_rows(cos, kPairRun) && has_dense_rows(sin, kPairRun);
  launch(p, call.stream());
}

// The same for one table that holds the cosines, then the sines.
void launch_with_table(const Call& call, TableRopeParams& p, Dim tokens,
                       const TensorView& positions, const TensorView& table, DType dtype,
                       int64_t rope_dim, bool is_neox) {
  check(table).shape({any("max_positions"), Dim("rope_dim", rope_dim)}).dense_rows();
  const int64_t pairs = rope_dim / 2;
  launch_with_tables(call, p, tokens, positions, columns(table, 0, pairs),
                     columns(table, pairs, pairs), dtype, rope_dim, is_neox);
}

// [tokens, heads * head_size] as [tokens, heads, head_size], which is also taken as it is.
TensorView split_heads(const TensorView& x, Dim tokens, Dim head_size) {
  if (x.rank == 3) return check(x).shape({tokens, any("heads"), head_size}).dense_rows(), x;
  check(x).shape({tokens, any("heads*head_size")}).dense_rows();
  check(x).require(x.size(1) % head_size == 0, "have a width that is a multiple of ", head_size,
                   ", got ", x.size(1));
  TensorView split = columns(x.unsqueeze(1), 0, head_size);
  split.shape[1] = x.size(1) / head_size;
  split.strides[1] = head_size;
  return split;
}

// Without outputs it works in place. M-RoPE takes the kernel that can also normalise.
AL_OP(apply_rope_with_cos_sin_cache, const TensorView& query, const OptionalTensor& key,
      const OptionalTensor& query_out, const OptionalTensor& key_out, const TensorView& positions,
      int64_t head_size, const TensorView& cos_sin_cache, bool is_neox, int64_t time_pairs,
      int64_t height_pairs, int64_t width_pairs, bool mrope_interleaved) {
  const auto [max_positions, dim] = check(cos_sin_cache).dims("max_positions", "rotary_dim");
  const bool has_axes = (time_pairs || height_pairs || width_pairs) && positions.rank == 2;
  const Dim head("head_size", head_size);
  const Dim tokens =
      has_axes ? Dim("tokens", positions.size(1)) : check(positions).dims("tokens")[0];
  check(cos_sin_cache)
      .require(dim > 0 && dim % 2 == 0 && dim <= head_size,
               "have an even, positive width of at most ", head, ", got ", dim.size);
  check(query).dtype(k16Bit);
  const auto for_both = [&](auto add) {
    for (const auto& [x, out] : {std::pair{OptionalTensor(query), query_out}, {key, key_out}}) {
      if (!x) continue;
      check(*x).dtype_of(query);
      const TensorView heads = split_heads(*x, tokens, head);
      check_out(out, *x);
      add(heads, out ? split_heads(*out, tokens, head) : heads);
    }
  };
  if (has_axes) {
    NormRopeParts parts(call, query.dtype, tokens, positions, cos_sin_cache, is_neox,
                        {time_pairs, height_pairs, width_pairs, mrope_interleaved}, 0);
    for_both([&](const TensorView& x, const TensorView& out) { parts.add(x, out, {}, true); });
    return parts.launch();
  }
  TableRopeParams p{};
  PartList parts(call, p, tokens);
  for_both([&, dim = dim](const TensorView& x, const TensorView& out) {
    add_rotated(parts, x, out, dim, is_neox);
  });
  launch_with_table(call, p, tokens, positions, cos_sin_cache, query.dtype, dim, is_neox);
}

AL_OP(apply_rope_with_tables, const TensorView& query, const OptionalTensor& key,
      const TensorView& query_out, const OptionalTensor& key_out, const TensorView& positions,
      const TensorView& cos, const TensorView& sin, bool is_neox, bool rotate_last) {
  const auto [tokens, heads, head_dim] = check(query).dims("tokens", "heads", "head_dim");
  const int64_t dim = 2 * check(cos).dims("max_positions", "rotary_dim/2")[1];
  check(cos).require(dim > 0 && dim <= head_dim, "be 1 to ", head_dim / 2, " wide, got ", dim / 2);
  check(query).dtype(k16Bit).dense_rows();
  check_out(query_out, query);
  call.require(!key == !key_out, "out must have a key exactly if key is given");
  TableRopeParams p{};
  PartList parts(call, p, tokens);
  add_rotated(parts, query, query_out, dim, is_neox, rotate_last);
  if (key) {
    check(*key).shape({tokens, any("kv_heads"), head_dim}).dtype_of(query).dense_rows();
    check_out(key_out, *key);
    add_rotated(parts, *key, key_out, dim, is_neox, rotate_last);
  }
  launch_with_tables(call, p, tokens, positions, cos, sin, query.dtype, dim, is_neox);
}

// ---- Queries and keys that come as a rotary part and a plain ("nope") part.

// Checks `rope` as the first input of an op, and returns tokens, heads and rope_dim.
std::array<Dim, 3> rope_dims(const TensorView& rope) {
  const auto dims = check(rope).dims("tokens", "heads", "rope_dim");
  check(rope).dtype(k16Bit).require(dims[2] > 0 && dims[2] % 2 == 0,
                                    "have an even, positive width, got ", dims[2].size);
  return dims;
}

void check_keys(const TensorView& k_rope, const TensorView& q_rope, Dim tokens, Dim rope_dim) {
  if (k_rope.rank == 2) check(k_rope).shape({tokens, rope_dim});
  if (k_rope.rank != 2) check(k_rope).shape({tokens, any("kv_heads"), rope_dim});
  check(k_rope).dtype_of(q_rope);
}

// `other` has the tokens, heads and dtype of `rope`, and any width.
void check_beside(const TensorView& other, const TensorView& rope) {
  const Dim tokens("tokens", rope.size(0));
  if (rope.rank == 2) check(other).shape({tokens, any("width")});
  if (rope.rank == 3) check(other).shape({tokens, Dim("heads", rope.size(1)), any("width")});
  check(other).dtype_of(rope);
}

void add_quantized(PartList& parts, const TensorView& x, const TensorView& out,
                   PartList::Options options) {
  check(out).shape_of(x).dtype(kFp8Types);
  parts.add(with_head_axis(x), with_head_axis(out), options);
}

void add_quantized_side(PartList& parts, const TensorView& rope, const OptionalTensor& nope,
                        const TensorView& rope_out, const TensorView& nope_out, float scale,
                        bool is_neox) {
  add_quantized(parts, rope, rope_out, {rotation(is_neox), {.multiplier = scale}});
  if (!nope) return;
  check_beside(*nope, rope);
  add_quantized(parts, *nope, nope_out, {.scale = {.multiplier = scale}});
}

void rope_quantize_fp8(const Call& call, const TensorView& q_rope, const TensorView& k_rope,
                       const OptionalTensor& q_nope, const OptionalTensor& k_nope,
                       const TensorView& cos_sin_cache, const TensorView& pos_ids, bool is_neox,
                       double quant_scale_q, double quant_scale_kv, const TensorView& q_rope_out,
                       const TensorView& k_rope_out, const TensorView& q_nope_out,
                       const TensorView& k_nope_out) {
  const auto [tokens, heads, rope_dim] = rope_dims(q_rope);
  check_keys(k_rope, q_rope, tokens, rope_dim);
  TableRopeParams p{};
  PartList parts(call, p, tokens);
  add_quantized_side(parts, k_rope, k_nope, k_rope_out, k_nope_out,
                     positive(call, "quant_scale_kv", quant_scale_kv), is_neox);
  add_quantized_side(parts, q_rope, q_nope, q_rope_out, q_nope_out,
                     positive(call, "quant_scale_q", quant_scale_q), is_neox);
  launch_with_table(call, p, tokens, pos_ids, cos_sin_cache, q_rope.dtype, rope_dim, is_neox);
}
AL_EXPORT(rope_quantize_fp8);

// The two caches are ckv and kpe if the keys have no head axis, else K and V.
void rope_quantize_fp8_append_paged_kv_cache(
    const Call& call, const TensorView& q_rope, const TensorView& k_rope,
    const OptionalTensor& q_nope, const OptionalTensor& k_nope, const OptionalTensor& v,
    const TensorView& cos_sin_cache, const TensorView& pos_ids, const TensorView& first_cache,
    const TensorView& second_cache, const TensorView& kv_indices, const TensorView& kv_indptr,
    const TensorView& batch_indices, const TensorView& positions, bool is_neox,
    double quant_scale_q, double quant_scale_kv, int64_t page_size, std::string_view kv_layout,
    const TensorView& q_rope_out, const TensorView& q_nope_out) {
  const auto [tokens, heads, rope_dim] = rope_dims(q_rope);
  check_keys(k_rope, q_rope, tokens, rope_dim);
  if (k_nope) check_beside(*k_nope, k_rope);
  const bool is_mla = k_rope.rank == 2;
  call.require(is_mla != v.has_value(), "v must be None exactly if k_rope has no head axis (MLA)");
  call.require(page_size > 0, "page_size must be positive, got ", page_size);
  check(first_cache).dtype(kFp8Types);
  for (const TensorView* out : {&second_cache, &q_rope_out, &q_nope_out}) {
    check(*out).dtype_of(first_cache);
  }
  const Dim rows("page_size", page_size), nope_dim("nope_dim", k_nope ? k_nope->size(-1) : 0);
  const StaticScale scale{.multiplier = positive(call, "quant_scale_kv", quant_scale_kv)};

  TableRopeParams p{};
  PartList parts(call, p, tokens);
  TensorView rope_cache, nope_cache;
  if (is_mla) {
    check_kv_layout(call, kv_layout);
    check(first_cache).shape({any("pages"), rows, nope_dim});
    check(second_cache).shape({Dim("pages", first_cache.size(0)), rows, rope_dim});
    nope_cache = first_cache.unsqueeze(2);
    rope_cache = second_cache.unsqueeze(2);
  } else {
    check_beside(*v, k_rope);
    const Dim kv_heads("kv_heads", k_rope.size(1));
    const TensorView keys = as_nhd(call, first_cache, kv_layout, any("pages"), rows, kv_heads,
                                   Dim("rope_dim+nope_dim", rope_dim + nope_dim));
    const TensorView values = as_nhd(call, second_cache, kv_layout, Dim("pages", keys.size(0)),
                                     rows, kv_heads, Dim("v_dim", v->size(2)));
    check(keys).dense_rows().writable();
    rope_cache = columns(keys, 0, rope_dim);
    nope_cache = columns(keys, rope_dim, nope_dim);
    parts.add(*v, values, {.scale = scale});
  }
  parts.add(with_head_axis(k_rope), rope_cache, {rotation(is_neox), scale});
  if (k_nope) parts.add(with_head_axis(*k_nope), nope_cache, {.scale = scale});
  add_quantized_side(parts, q_rope, q_nope, q_rope_out, q_nope_out,
                     positive(call, "quant_scale_q", quant_scale_q), is_neox);
  p.placement =
      page_table(call, tokens, batch_indices, positions, kv_indices, kv_indptr, rope_cache);
  launch_with_table(call, p, tokens, pos_ids, cos_sin_cache, q_rope.dtype, rope_dim, is_neox);
}
AL_EXPORT(rope_quantize_fp8_append_paged_kv_cache);

void fused_qk_rope_concat_and_cache_mla(const Call& call, const TensorView& q_nope,
                                        const TensorView& q_pe, const TensorView& kv_c,
                                        const TensorView& k_pe, const TensorView& kv_cache,
                                        const TensorView& q_out, const TensorView& slot_mapping,
                                        const TensorView& k_scale, const TensorView& q_scale,
                                        const TensorView& positions, const TensorView& cos_cache,
                                        const TensorView& sin_cache, bool is_neox,
                                        bool is_nope_first, bool compute_all_q_rope) {
  const auto [tokens, heads, rope_dim] = rope_dims(q_pe);
  const DType x = q_pe.dtype;
  check_beside(q_nope, q_pe);
  check_keys(k_pe, q_pe, tokens, rope_dim);
  const TensorView latent = with_head_axis(kv_c), key = with_head_axis(k_pe);
  const Dim latent_dim("latent_dim", q_nope.size(2)), kv_heads("kv_heads", key.size(1));
  const Dim entry("latent_dim+rope_dim", latent_dim + rope_dim);
  check(latent).shape({tokens, kv_heads, latent_dim}).dtype({x});
  const TensorView cache = kv_cache.rank == 3 ? kv_cache.unsqueeze(2) : kv_cache;
  check(cache).shape({any("pages"), any("page_size"), kv_heads, entry});
  check(q_out).shape({tokens, heads, entry});
  for (const TensorView* out : {&cache, &q_out}) {
    check(*out).dtype({x, kE4M3, kE4M3Fnuz}).dense_rows().writable();
  }
  check(q_out).require(!is_fp8(q_out.dtype) || is_fp8(cache.dtype), "be ", x,
                       " when kv_cache is, got ", q_out.dtype);

  TableRopeParams p{};
  p.placement.paged = leading_slots(call, slot_mapping, cache, tokens);
  PartList parts(call, p, slot_mapping.size(0));
  const auto add = [&](const TensorView& nope, const TensorView& pe, const TensorView& out,
                       const TensorView& given_scale) {
    const StaticScale scale = divided_by(call, given_scale);
    parts.add(pe, columns(out, is_nope_first ? nope.size(2) : 0, pe.size(2)),
              {rotation(is_neox), scale});
    parts.add(nope, columns(out, is_nope_first ? 0 : pe.size(2), nope.size(2)),
              {Rotation::kNone, scale});
  };
  add(latent, key, cache, k_scale);
  add(q_nope, q_pe, q_out, q_scale);
  p.keeps_padding = compute_all_q_rope;
  launch_with_tables(call, p, tokens, positions, cos_cache, sin_cache, x, rope_dim, is_neox);
}
AL_EXPORT(fused_qk_rope_concat_and_cache_mla);

}  // namespace
}  // namespace aiter_like
