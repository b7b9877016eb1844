#include "params/cache.h"

#include <bit>

#include "host/groups.h"
#include "host/overlap.h"
#include "host/parts.h"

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
  if (q_weight) check(*q_weight).shape({latent_dim}).dtype({x}).dense_rows(kLatentChunk);
  const bool q_has_spare = !q_weight && q_out.dtype != kE2M1x2;
  if (!q_has_spare) check(q_pe).writable();

  const auto entry_of = [&, latent_dim = latent_dim](const TensorView& out) {
    check(out).dtype({x, kE4M3, kE4M3Fnuz, kE2M1x2});
    if (out.dtype != kE2M1x2) return Dim("latent_dim+rope_dim", latent_dim + rope_dim);
    call.require(group_size == 32, "group_size must be 32 for MXFP4, got ", group_size);
    return Dim("17*latent_dim/32", mxfp4_bytes(latent_dim));
  };
  check(kv_cache).shape({any("pages"), any("page_size"), kv_heads, entry_of(kv_cache)});
  check(q_out).shape({tokens, heads, entry_of(q_out)});
  for (const TensorView* out : {&kv_cache, &q_out})
    check(*out).dense_rows(out->dtype == kE2M1x2 ? 4 : kLatentChunk).writable();
  check(q_out)
      .require(q_out.dtype == x || kv_cache.dtype != x, "be ", x, " when kv_cache is, got ",
               q_out.dtype)
      .require(q_out.dtype != kE2M1x2 || kv_cache.dtype == kE2M1x2, "not be ", kE2M1x2,
               " unless kv_cache is, which is ", kv_cache.dtype);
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
          .q_has_spare = q_has_spare,
      },
      call.stream());
}
AL_EXPORT(fused_qk_norm_rope_group_quant_concat_and_cache_mla);

// `values` is [pages, page_size, kv_heads, width], of bytes if it is e2m1.
GatherCacheParams::Field gathered_field(const TensorView& values, const OptionalTensor& scales) {
  const int per_item = values.dtype == kE2M1x2 ? 2 : 1;
  const int64_t width = values.size(3) * per_item;
  check(values)
      .dtype({kBF16, kF16, kE4M3, kE4M3Fnuz, kE5M2, kI8, kE2M1x2})
      .dense_rows(values.item_bytes == 1 ? 4 : kLatentChunk)
      .require(width % kLatentChunk == 0, "have a width that is a multiple of ", kLatentChunk,
               ", got ", width);
  GatherCacheParams::Field field{.values = strided<3>(values),
                                 .width = int(width),
                                 .is_aligned = has_dense_rows(values, kLatentChunk)};
  if (!scales) return field;
  const Dim pages("pages", values.size(0)), rows("page_size", values.size(1));
  const Dim heads("kv_heads", values.size(2));
  if (scales->rank == 5) check(*scales).shape({pages, rows, heads, any("groups/4"), 4});
  if (scales->rank != 5) check(*scales).shape({pages, rows, heads, any("groups")});
  check(*scales).dtype({kF32, kE8M0, kU8, kE4M3});
  check(values).require(values.item_bytes == 1, "be quantised to have scales, got ", values.dtype);
  const int64_t groups = scales->size(3) * (scales->rank == 5 ? 4 : 1);
  check(*scales).require(groups > 0 && width % (groups * kLatentChunk) == 0, "split ", width,
                         " into groups of 8 or a multiple, got ", groups);
  field.scales = group_scales(*scales);
  field.group_size = FastDiv::by(width / groups);
  return field;
}

// `kv_cache`, `scales` and `pe` are the fields of one cache layout, cut apart by the Python side.
// Rows are named by `slots`, or else by the next three.
void gather_cache(const Call& call, const TensorView& kv_cache, const OptionalTensor& scales,
                  const OptionalTensor& pe, const OptionalTensor& scale,
                  const OptionalTensor& slots, const OptionalTensor& block_table,
                  const OptionalTensor& cu_seq_lens, const OptionalTensor& seq_starts,
                  const TensorView& out) {
  const auto [pages, page_size, heads, _] =
      check(kv_cache).dims("pages", "page_size", "kv_heads", "width");
  call.count("the width", 2 * kv_cache.size(3));
  GatherCacheParams p{.fields = {gathered_field(kv_cache, scales)},
                      .scale = head_scales(call, scale, heads),
                      .heads = FastDiv::by(heads)};
  if (pe) {
    check(*pe).shape({pages, page_size, heads, any("rope_dim")});
    p.fields[1] = gathered_field(*pe, {});
    p.fields[1].out_column = p.fields[0].width;
  }
  const TensorView rows = heads == 1 ? with_head_axis(out) : out;
  if (slots) p.paged = paged_slots(call, *slots, kv_cache);
  check(rows)
      .shape({slots ? Dim("tokens", slots->size(0)) : any("tokens"), heads,
              Dim("width", p.fields[0].width + p.fields[1].width)})
      .dtype(k16Bit)
      .dense_rows(kLatentChunk)
      .writable();
  if (!slots) {
    call.require(block_table && cu_seq_lens, "block_table and cu_seq_lens must be tensors");
    p.requests = request_rows(call, rows.size(0), *block_table, *cu_seq_lens, seq_starts, kv_cache);
  }
  p.out = strided<2>(rows);
  p.rows = call.count("tokens * kv_heads", rows.size(0) * heads);
  launch(p, call.stream());
}
AL_EXPORT(gather_cache);

}  // namespace
}  // namespace aiter_like
