#include "params/paged.h"

#include "host/parts.h"

namespace aiter_like {
namespace {

using enum DType;

constexpr DType kCopiedTypes[] = {kBF16, kF16, kF32, kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz, kU8, kI8};

// Copies or casts two inputs, each [tokens, heads, width], to their caches.
struct Write {
  TensorView from, to;
  StaticScale scale = {};
};

void write_both(const Call& call, const Placement& placement, int64_t tokens, const Write& first,
                const Write& second) {
  PartsParams p{.placement = placement};
  PartList parts(call, p, tokens);
  parts.add(first.from, first.to, {.scale = first.scale});
  parts.add(second.from, second.to, {.scale = second.scale});
  launch(p, call.stream());
}

// ---- FlashInfer's writers, which go through a page table.

// Without `v_cache`, axis 1 of `paged_kv_cache` holds K and V.
void append_paged_kv_cache(const Call& call, const TensorView& append_key,
                           const TensorView& append_value, const TensorView& batch_indices,
                           const TensorView& positions, const TensorView& paged_kv_cache,
                           const OptionalTensor& v_cache, const TensorView& kv_indices,
                           const TensorView& kv_indptr, std::string_view kv_layout) {
  const auto [tokens, heads, head_dim] = check(append_key).dims("tokens", "kv_heads", "head_dim");
  check(append_key).dtype(kCopiedTypes);
  check(append_value).shape({tokens, heads, any("v_dim")}).dtype_of(append_key);
  const auto [keys, values] = nhd_pair(call, paged_kv_cache, v_cache, kv_layout, heads, head_dim,
                                       Dim("v_dim", append_value.size(2)));
  check(keys).dtype_of(append_key);
  check(values).dtype_of(append_key);
  write_both(call, page_table(call, tokens, batch_indices, positions, kv_indices, kv_indptr, keys),
             tokens, {append_key, keys}, {append_value, values});
}
AL_EXPORT(append_paged_kv_cache);

void append_paged_mla_kv_cache(const Call& call, const TensorView& append_ckv,
                               const TensorView& append_kpe, const TensorView& batch_indices,
                               const TensorView& positions, const TensorView& ckv_cache,
                               const TensorView& kpe_cache, const TensorView& kv_indices,
                               const TensorView& kv_indptr) {
  const auto [tokens, latent_dim] = check(append_ckv).dims("tokens", "latent_dim");
  check(append_ckv).dtype(kCopiedTypes);
  check(append_kpe).shape({tokens, any("rope_dim")}).dtype(kCopiedTypes);
  check(ckv_cache).shape({any("pages"), any("page_size"), latent_dim}).dtype_of(append_ckv);
  check(kpe_cache)
      .shape({Dim("pages", ckv_cache.size(0)), Dim("page_size", ckv_cache.size(1)),
              Dim("rope_dim", append_kpe.size(1))})
      .dtype_of(append_kpe);
  write_both(call,
             page_table(call, tokens, batch_indices, positions, kv_indices, kv_indptr, ckv_cache),
             tokens, {append_ckv.unsqueeze(1), ckv_cache.unsqueeze(2)},
             {append_kpe.unsqueeze(1), kpe_cache.unsqueeze(2)});
}
AL_EXPORT(append_paged_mla_kv_cache);

void get_batch_indices_positions(const Call& call, const TensorView& append_indptr,
                                 const TensorView& seq_lens, int64_t nnz,
                                 const TensorView& batch_indices, const TensorView& positions) {
  check(append_indptr).shape({any("batch+1")}).dtype(kIndexTypes).at_least(0, 1);
  const Dim batch("batch", append_indptr.size(0) - 1);
  check(seq_lens).shape({batch}).dtype(kIndexTypes);
  call.require(nnz >= 0, "nnz must be at least 0, got ", nnz);
  check(batch_indices).shape({Dim("nnz", nnz)}).dtype({kI32}).writable();
  check(positions).shape({Dim("nnz", nnz)}).dtype({kI32}).writable();
  launch(TokenPositionsParams{indices(append_indptr), indices(seq_lens), strided<1>(batch_indices),
                              strided<1>(positions), call.count("batch", batch),
                              call.count("nnz", nnz), rows_of(call, append_indptr, nnz),
                              call.fault(seq_lens,
                                         "holds a length below its request's appended tokens, or "
                                         "past 2^31; those positions are -1")},
         call.stream());
}
AL_EXPORT(get_batch_indices_positions);

// ---- aiter's writers, which take slots.

void concat_and_cache_mla(const Call& call, const TensorView& kv_c, const TensorView& k_pe,
                          const TensorView& kv_cache, const TensorView& slot_mapping,
                          std::string_view kv_cache_dtype, const OptionalTensor& scale,
                          bool bytes_are_fnuz) {
  const auto [tokens, latent_dim] = check(kv_c).dims("tokens", "latent_dim");
  check(kv_c).dtype(kCopiedTypes);
  const CacheDType stored(call, kv_cache_dtype, bytes_are_fnuz);
  check(k_pe).shape({tokens, any("rope_dim")}).dtype_of(kv_c);
  const int64_t rope_dim = k_pe.size(1);
  check(kv_cache)
      .shape({any("pages"), any("page_size"), Dim("latent_dim+rope_dim", latent_dim + rope_dim)})
      .dense_rows()
      .writable();
  const TensorView cache = stored.of(kv_cache, kv_c).unsqueeze(2);
  const StaticScale divisor = stored.scale(scale, 1);
  const Placement slots{leading_slots(call, slot_mapping, cache, tokens)};
  write_both(call, slots, slot_mapping.size(0),
             {kv_c.unsqueeze(1), columns(cache, 0, latent_dim), divisor},
             {k_pe.unsqueeze(1), columns(cache, latent_dim, rope_dim), divisor});
}
AL_EXPORT(concat_and_cache_mla);

void concat_mla_k(const Call& call, const TensorView& k, const TensorView& k_nope,
                  const TensorView& k_pe) {
  const auto [tokens, heads, nope_dim] = check(k_nope).dims("tokens", "heads", "nope_dim");
  check(k_nope).dtype(kCopiedTypes);
  TensorView shared = with_head_axis(k_pe);
  check(shared).shape({tokens, 1, any("rope_dim")}).dtype_of(k_nope);
  const int64_t rope_dim = shared.size(2);
  check(k)
      .shape({tokens, heads, Dim("nope_dim+rope_dim", nope_dim + rope_dim)})
      .dtype_of(k_nope)
      .writable();
  shared.shape[1] = heads, shared.strides[1] = 0;
  write_both(call, {}, tokens, {k_nope, columns(k, 0, nope_dim)},
             {shared, columns(k, nope_dim, rope_dim)});
}
AL_EXPORT(concat_mla_k);

// The next two write the tokens that have both a key and a slot.
void reshape_and_cache_flash(const Call& call, const TensorView& key, const TensorView& value,
                             const TensorView& key_cache, const TensorView& value_cache,
                             const TensorView& slot_mapping, std::string_view kv_cache_dtype,
                             const OptionalTensor& k_scale, const OptionalTensor& v_scale,
                             bool bytes_are_fnuz) {
  const auto [tokens, heads, head_dim] = check(key).dims("tokens", "kv_heads", "head_dim");
  check(key).dtype(kCopiedTypes);
  const CacheDType stored(call, kv_cache_dtype, bytes_are_fnuz);
  const TensorView keys = stored.of(key_cache, key);
  check(value).shape({tokens, heads, any("v_dim")}).dtype_of(key);
  check(key_cache).shape({any("pages"), any("page_size"), heads, head_dim});
  check(value_cache)
      .shape({Dim("pages", key_cache.size(0)), Dim("page_size", key_cache.size(1)), heads,
              Dim("v_dim", value.size(2))})
      .dtype_of(key_cache);
  const Placement slots{paged_slots(call, slot_mapping, key_cache)};
  write_both(call, slots, std::min(tokens.size, slot_mapping.size(0)),
             {key, keys, stored.scale(k_scale, heads)},
             {value, stored.of(value_cache, value), stored.scale(v_scale, heads)});
}
AL_EXPORT(reshape_and_cache_flash);

void reshape_and_cache(const Call& call, const TensorView& key, const TensorView& value,
                       const TensorView& key_cache, const TensorView& value_cache,
                       const TensorView& slot_mapping, std::string_view kv_cache_dtype,
                       const OptionalTensor& k_scale, const OptionalTensor& v_scale,
                       bool asm_layout, bool bytes_are_fnuz) {
  constexpr int kChunk = 8;
  const auto [tokens, heads, head_dim] = check(key).dims("tokens", "kv_heads", "head_dim");
  check(key).dtype(k16Bit).dense_rows(kChunk);
  check(value).shape_of(key).dtype_of(key).dense_rows(kChunk);
  const CacheDType stored(call, kv_cache_dtype, bytes_are_fnuz);
  const TensorView keys = stored.of(key_cache, key);
  check(key_cache).shape({any("pages"), heads, any("head_dim/x"), any("page_size"), any("x")});
  const Dim pages("pages", key_cache.size(0)), page_size("page_size", key_cache.size(3));
  const Dim x("x", key_cache.size(4));
  check(key_cache)
      .require(x > 0 && x % kChunk == 0 && key_cache.size(2) * x == head_dim, "split ", head_dim,
               " into runs of 8 channels or a multiple, got ", key_cache.size(2), " runs of ", x)
      .dense_rows(kChunk)
      .writable();
  if (asm_layout) {
    check(key_cache).require(page_size % x == 0, "have a page size that is a multiple of ", x,
                             " with asm_layout, got ", page_size.size);
    check(value_cache).shape({pages, heads, Dim("page_size/x", page_size / x), head_dim, x});
  } else {
    check(value_cache).shape({pages, heads, head_dim, page_size});
  }
  check(value_cache).dtype_of(key_cache).writable();
  call.count("tokens * kv_heads * head_dim / 16", tokens * heads * head_dim / 16);
  call.count("kv_heads * head_dim", heads * head_dim);
  launch(
      TransposedCacheParams{
          .key = strided<2>(key),
          .value = strided<2>(value),
          .key_cache = strided<4>(keys),
          .value_cache = strided<5>(asm_layout ? value_cache : value_cache.unsqueeze(2)),
          .key_scale = stored.scale(k_scale, heads),
          .value_scale = stored.scale(v_scale, heads),
          .paged = paged_slots(call, slot_mapping, transposed(key_cache, 1, 3)),
          .head_dim = FastDiv::by(head_dim),
          .x = FastDiv::by(x),
          .y = FastDiv::by(asm_layout ? x : page_size),
          .tokens =
              head_dim ? call.count("tokens", std::min(tokens.size, slot_mapping.size(0))) : 0,
          .heads = int(heads),
          .has_aligned_runs = page_size % kChunk == 0 && has_dense_rows(value_cache, kChunk),
      },
      call.stream());
}
AL_EXPORT(reshape_and_cache);

}  // namespace
}  // namespace aiter_like
