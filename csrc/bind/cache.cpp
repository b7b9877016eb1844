#include "params/cache.h"

#include <bit>

#include "host/numbers.h"
#include "host/overlap.h"
#include "host/paged.h"

namespace aiter_like {
namespace {

using enum DType;

// Elements per access, which is what rows must be aligned to.
constexpr int kLatentChunk = 8;
constexpr int kRopeChunk = 4;

bool is_32_64_or_128(int64_t n) { return n == 32 || n == 64 || n == 128; }

void fused_qk_norm_rope_group_quant_concat_and_cache_mla(
    const Call& call, const TensorView& q_nope, const TensorView& q_pe, const TensorView& kv_c,
    const TensorView& k_pe, const TensorView& k_weight, const OptionalTensor& q_weight,
    const TensorView& kv_cache, const TensorView& q_out, const TensorView& slot_mapping,
    const TensorView& q_scale, const TensorView& positions, const TensorView& cos_cache,
    const TensorView& sin_cache, double eps, int64_t group_size, bool is_neox, bool is_nope_first,
    const OptionalTensor& k_pe_cache) {
  const auto [tokens, heads, latent_dim] = check(q_nope).dims("tokens", "heads", "latent_dim");
  check(q_nope).dtype(k16Bit).dense_rows(kLatentChunk);
  const DType x = q_nope.dtype;
  check(q_pe).shape({tokens, heads, any("rope_dim")}).dtype({x}).dense_rows(kRopeChunk);
  check(kv_c).shape({tokens, any("kv_heads"), latent_dim}).dtype({x}).dense_rows(kLatentChunk);
  const Dim rope_dim("rope_dim", q_pe.size(2)), kv_heads("kv_heads", kv_c.size(1));
  check(k_pe).shape({tokens, kv_heads, rope_dim}).dtype({x}).dense_rows(kRopeChunk).writable();

  call.require(is_32_64_or_128(group_size), "group_size must be 32, 64 or 128, got ", group_size);
  check(q_pe).require(is_32_64_or_128(rope_dim), "be 32, 64 or 128 wide, got ", rope_dim.size);
  check(q_nope).require(
      latent_dim > 0 && latent_dim <= kMaxLatentDim && latent_dim % group_size == 0,
      "have a width that is a multiple of group_size=", group_size, ", up to ", kMaxLatentDim,
      ", got ", latent_dim.size);
  static_assert(kMaxLatentDim / 32 <= 32, "the scales always fit in the rope part's bytes");

  check(k_weight).shape({latent_dim}).dtype({x}).dense_rows(kLatentChunk);
  if (q_weight) {
    check(*q_weight).shape({latent_dim}).dtype({x}).dense_rows(kLatentChunk);
    check(q_pe).writable();
  }

  const Dim entry("latent_dim+rope_dim", latent_dim + rope_dim);
  check(kv_cache)
      .shape({any("pages"), any("page_size"), kv_heads, entry})
      .dtype({x, kE4M3, kE4M3Fnuz})
      .dense_rows(kLatentChunk)
      .writable();
  check(q_out)
      .shape({tokens, heads, entry})
      .dtype({x, kE4M3, kE4M3Fnuz})
      .dense_rows(kLatentChunk)
      .writable()
      .require(!is_fp8(q_out.dtype) || is_fp8(kv_cache.dtype), "be ", x, " when kv_cache is, got ",
               q_out.dtype);
  if (k_pe_cache) {
    const Dim pages("pages", kv_cache.size(0)), page_size("page_size", kv_cache.size(1));
    check(*k_pe_cache)
        .shape({pages, page_size, kv_heads, rope_dim})
        .dtype({x})
        .dense_rows(kRopeChunk)
        .writable();
    TensorView spare = kv_cache;
    if (is_nope_first) spare.data += latent_dim * kv_cache.item_bytes;
    spare.shape[3] = rope_dim;
    check(*k_pe_cache)
        .require(is_same_view(*k_pe_cache, spare) || !overlap(*k_pe_cache, kv_cache),
                 "not overlap kv_cache unless it is the spare ", rope_dim.size,
                 " columns of a 16-bit one, but they share memory");
  }

  const PagedSlots paged = paged_slots(call, slot_mapping, kv_cache);
  const int64_t count = slot_mapping.size(0);
  check(slot_mapping).require(count <= tokens, "have at most ", tokens, " slots, got ", count);
  check(positions).shape({tokens}).dtype(kIndexTypes);

  const auto side = [&](const TensorView& nope, const TensorView& pe, const void* weight) {
    return FusedMLACacheParams::Side{strided<2>(nope), strided<2>(pe), weight,
                                     FastDiv::by(nope.size(1)),
                                     call.count("tokens * heads", count * nope.size(1))};
  };
  launch(
      FusedMLACacheParams{
          .dtype = x,
          .q = side(q_nope, q_pe, q_weight ? q_weight->data : nullptr),
          .k = side(kv_c, k_pe, k_weight.data),
          .q_out = strided<2>(q_out),
          .kv_cache = strided<3>(kv_cache),
          .k_pe_cache = strided<3>(k_pe_cache),
          .paged = paged,
          .positions = indices(positions),
          .rope = rotary_tables(call, positions, cos_cache, sin_cache, x, rope_dim, kRopeChunk,
                                is_neox),
          .q_scale = divided_by(call, q_scale),
          .eps = not_negative(call, "eps", eps),
          .latent_dim = int(latent_dim),
          .log2_group_size = std::countr_zero(uint64_t(group_size)),
          .latent_column = is_nope_first ? 0 : int(rope_dim),
          .spare_column = is_nope_first ? int(latent_dim) : 0,
      },
      call.stream());
}
AL_EXPORT(fused_qk_norm_rope_group_quant_concat_and_cache_mla);

// `kv_cache`, `scales` and `pe` are the fields of one cache layout, cut apart by the Python side.
void dequantize_mla_cache(const Call& call, const TensorView& kv_cache,
                          const OptionalTensor& scales, const OptionalTensor& pe,
                          const TensorView& slots, const TensorView& out) {
  const auto [pages, page_size, heads, latent_dim] =
      check(kv_cache).dims("pages", "page_size", "kv_heads", "latent_dim");
  check(kv_cache)
      .dtype({kBF16, kF16, kE4M3, kE4M3Fnuz})
      .dense_rows(kLatentChunk)
      .require(latent_dim % kLatentChunk == 0, "have a latent width that is a multiple of ",
               kLatentChunk, ", got ", latent_dim.size)
      .require(is_fp8(kv_cache.dtype) == scales.has_value(), "have scales exactly if it is fp8");
  int64_t group_size = latent_dim;
  if (scales) {
    check(*scales).shape({pages, page_size, heads, any("groups")}).dtype({kF32, kE8M0, kU8});
    const int64_t groups = scales->size(3);
    check(*scales).require(groups > 0 && latent_dim % (groups * kLatentChunk) == 0, "split ",
                           latent_dim, " into groups of 8 or a multiple, got ", groups);
    group_size = latent_dim / groups;
  }
  if (pe) {
    check(*pe).shape({pages, page_size, heads, any("rope_dim")}).dtype(k16Bit);
    check(*pe)
        .dense_rows(kLatentChunk)
        .require(pe->size(3) % kLatentChunk == 0, "have a width that is a multiple of ",
                 kLatentChunk, ", got ", pe->size(3));
  }
  const int64_t rope_dim = pe ? pe->size(3) : 0;
  const PagedSlots paged = paged_slots(call, slots, kv_cache);
  check(out)
      .shape({Dim("tokens", slots.size(0)), heads, Dim("width", latent_dim + rope_dim)})
      .dtype(k16Bit)
      .dense_rows(kLatentChunk)
      .writable();

  launch(
      GatherMLACacheParams{
          .latent = strided<3>(kv_cache),
          .scales = strided<4>(scales),
          .pe = strided<3>(pe),
          .out = strided<2>(out),
          .paged = paged,
          .heads = FastDiv::by(heads),
          .group_size = FastDiv::by(group_size),
          .rows = call.count("tokens * kv_heads", slots.size(0) * heads),
          .latent_dim = int(latent_dim),
          .rope_dim = int(rope_dim),
      },
      call.stream());
}
AL_EXPORT(dequantize_mla_cache);

}  // namespace
}  // namespace aiter_like
