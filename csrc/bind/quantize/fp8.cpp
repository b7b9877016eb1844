#include "params/quantize.h"

#include "host/groups.h"
#include "host/packed_pages.h"
#include "host/parts.h"

namespace aiter_like {
namespace {

using enum DType;

constexpr int kChunk = 8;  // what rows of 16-bit inputs must be aligned to, in elements

// Fills in the rest of `p`, once its tensors and `tail_width` are set.
void launch_group_quant(const Call& call, GroupQuantParams p, int64_t tokens, int64_t width,
                        int log2_group, float least_amax, bool is_power_of_two) {
  const int runs =
      call.count("the width", round_up(width + p.tail_width, 1 << log2_group)) / kQuantizedRun;
  call.count("tokens * width / 16", tokens * runs);
  p.rule = ScaleRule::for_dtype(p.quantized.dtype, least_amax, is_power_of_two);
  p.token_runs = FastDiv::by(runs);
  p.tokens = int(tokens);
  p.width = int(width);
  p.log2_group_size = log2_group;
  p.is_aligned = has_16_byte_rows(p.quantized) && has_16_byte_rows(p.tail_out);
  launch(p, call.stream());
}

// `t` as [rows, width]. Its leading axes must have one stride between them.
TensorView as_rows(const TensorView& t) {
  check(t).require(t.rank > 0, "have at least one axis");
  TensorView rows = t;
  int64_t count = 1, stride = t.size(-1);
  for (int axis = t.rank - 2; axis >= 0; count *= t.shape[axis--]) {
    if (count == 1) stride = t.strides[axis];
    check(t).require(t.shape[axis] == 1 || t.strides[axis] == stride * count || t.numel() == 0,
                     "have evenly spaced rows; call contiguous() on it");
  }
  rows.rank = 2;
  rows.shape[0] = count, rows.shape[1] = t.size(-1);
  rows.strides[0] = stride, rows.strides[1] = t.stride(-1);
  return rows;
}

void dynamic_per_group_scaled_quant(const Call& call, const TensorView& out,
                                    const TensorView& input, const TensorView& scales,
                                    int64_t group_size, bool shuffle_scale,
                                    const OptionalTensor& num_rows, int64_t num_rows_factor) {
  check(input).dtype(k16Bit).dense_rows(kChunk);
  check(out).shape_of(input).dtype({kI8, kE4M3, kE4M3Fnuz}).dense_rows(4).writable();
  const auto [rows, width] = check(as_rows(input)).dims("rows", "width");
  const int log2_group = log2_group_size(call, "group_size", group_size, width);
  if (num_rows) check(*num_rows).one_element().dtype({kI32});
  call.require(num_rows_factor >= 0, "num_rows_factor must be at least 0, got ", num_rows_factor);
  launch_group_quant(
      call,
      {
          .input = strided<1>(as_rows(input)),
          .quantized = {strided<2>(as_rows(out).unsqueeze(1))},
          .scales = written_scales(as_rows(scales), rows, width, group_size, shuffle_scale),
          .token_limit = num_rows ? num_rows->as<int32_t>() : nullptr,
          .limit_factor = call.count("num_rows_factor", num_rows_factor),
      },
      rows, width, log2_group, 1e-10f, scales.dtype != kF32);
}
AL_EXPORT(dynamic_per_group_scaled_quant);

// ---- Packed caches.

// The numbers describe the format, and come from PackedFormat in ops/kv_cache/formats.py.
void quantize_and_cache_mla(const Call& call, const TensorView& kv_c, const TensorView& k_pe,
                            const TensorView& kv_cache, const TensorView& slot_mapping,
                            int64_t ckv_block, int64_t ckv_offset, int64_t ckv_row,
                            int64_t kpe_block, int64_t kpe_offset, int64_t kpe_row,
                            int64_t scale_block, int64_t scale_offset, int64_t scale_row,
                            int64_t entry, int64_t latent_dim, int64_t rope_dim, int64_t group_size,
                            int64_t scale_bytes, int64_t scale_padding) {
  check(kv_c)
      .shape({any("tokens"), Dim("latent_dim", latent_dim)})
      .dtype(k16Bit)
      .dense_rows(kChunk);
  const Dim tokens("tokens", kv_c.size(0));
  check(k_pe).shape({tokens, Dim("rope_dim", rope_dim)}).dtype_of(kv_c).dense_rows(kChunk);
  check(kv_cache).dtype({kE4M3, kI8, kU8}).writable();
  const PackedPages pages(kv_cache, Dim("entry", entry));
  const int log2_group = log2_group_size(call, "the layout's group size", group_size, latent_dim);
  const GroupQuantParams p{
      .input = strided<1>(kv_c),
      .quantized = {pages.field(ckv_block, ckv_offset, ckv_row, kE4M3)},
      .scales = pages.scales(scale_block, scale_offset, scale_row, scale_bytes == 4 ? kF32 : kE8M0),
      .tail = strided<1>(k_pe),
      .tail_out = pages.field(kpe_block, kpe_offset, kpe_row, kBF16),
      .paged = leading_slots(call, slot_mapping, kv_cache, tokens),
      .tail_width = int(rope_dim),
      .padded_groups = int(latent_dim / group_size + scale_padding),
  };
  launch_group_quant(call, p, slot_mapping.size(0), latent_dim, log2_group, 448 * 1e-4f, true);
}
AL_EXPORT(quantize_and_cache_mla);

// A page of the indexer's cache holds all its fp8 values, then all its fp32 scales.
// `bytes_are_fnuz` is the fp8 format of a uint8 cache.
void indexer_k_quant_and_cache(const Call& call, const TensorView& k, const TensorView& kv_cache,
                               const TensorView& slot_mapping, int64_t quant_block_size,
                               std::optional<std::string_view> scale_fmt, bool preshuffle,
                               bool bytes_are_fnuz) {
  const auto [tokens, head_dim] = check(k).dims("tokens", "head_dim");
  check(k).dtype(k16Bit).dense_rows(kChunk);
  const int log2_group = log2_group_size(call, "quant_block_size", quant_block_size, head_dim);
  const std::string_view format = scale_fmt.value_or("");
  call.require(format == "ue8m0" || format == "float32" || format == "fp32" || format.empty(),
               "scale_fmt must be 'ue8m0', or for no rounding None, '', 'fp32' or 'float32', got '",
               format, "'");
  check(kv_cache).dtype({kE4M3, kE4M3Fnuz, kU8}).writable();
  IndexerCache cache(kv_cache, head_dim, head_dim >> log2_group, preshuffle);
  if (kv_cache.dtype == kU8) cache.quantized.dtype = bytes_are_fnuz ? kE4M3Fnuz : kE4M3;
  const GroupQuantParams p{
      .input = strided<1>(k),
      .quantized = cache.quantized,
      .scales = cache.scales,
      .paged = paged_slots(call, slot_mapping, kv_cache),
  };
  launch_group_quant(call, p, std::min(tokens.size, slot_mapping.size(0)), head_dim, log2_group,
                     1e-4f, format == "ue8m0");
}
AL_EXPORT(indexer_k_quant_and_cache);

void cp_gather_indexer_k_quant_cache(const Call& call, const TensorView& kv_cache,
                                     const TensorView& dst_k, const TensorView& dst_scale,
                                     const TensorView& block_table, const TensorView& cu_seq_lens,
                                     bool preshuffle) {
  const auto [tokens, head_dim] = check(dst_k).dims("tokens", "head_dim");
  check(kv_cache).dtype({kE4M3, kE4M3Fnuz, kU8});
  check(dst_k).dtype({kE4M3, kE4M3Fnuz, kU8}).dense_rows(4).writable();
  if (is_fp8(kv_cache.dtype)) check(dst_k).dtype({kv_cache.dtype, kU8});
  check(dst_scale).shape({tokens, any("groups")}).dtype({kF32, kU8, kE4M3, kE4M3Fnuz});
  check(dst_scale).dense_rows(4 / dst_scale.item_bytes).writable();
  const int64_t scale_bytes = dst_scale.size(1) * dst_scale.item_bytes, groups = scale_bytes / 4;
  check(dst_scale).require(scale_bytes % 4 == 0 && groups > 0 && head_dim > 0 &&
                               head_dim % (groups * kQuantizedRun) == 0,
                           "hold fp32 scales that split ", head_dim, " into multiples of 16, got ",
                           scale_bytes, " bytes a row");
  const IndexerCache cache(kv_cache, head_dim, groups, preshuffle);
  check(kv_cache).require(kv_cache.size(1) > 0, "have a page size of at least 1");
  const auto [batch, max_pages] = check(block_table).dims("batch", "max_pages");
  check(block_table).dtype(kIndexTypes);
  check(cu_seq_lens).shape({Dim("batch+1", batch + 1)}).dtype(kIndexTypes);
  call.count("head_dim * 16", head_dim * 16);
  launch(
      GatherQuantizedParams{
          .quantized = cache.quantized,
          .scales = cache.scales,
          .quantized_out = strided<1>(dst_k),
          .scales_out = strided<1>(dst_scale),
          .page_table = strided<2>(block_table),
          .indptr = indices(cu_seq_lens),
          .rows = rows_of(call, cu_seq_lens, tokens),
          .table_width = call.bound(cu_seq_lens, max_pages,
                                    "holds a range that block_table does not cover; those tokens "
                                    "were skipped"),
          .page_count = call.bound(block_table, call.count("pages", kv_cache.size(0)),
                                   "holds a page past the cache; its tokens were skipped"),
          .page_size = FastDiv::by(call.count("page_size", kv_cache.size(1))),
          .token_runs = FastDiv::by(head_dim / kQuantizedRun),
          .tokens = call.count("tokens", tokens),
          .batch = call.count("batch", batch),
          .groups = int(groups),
          .is_aligned = has_16_byte_rows(cache.quantized) && has_16_byte_rows(strided<1>(dst_k)),
      },
      call.stream());
}
AL_EXPORT(cp_gather_indexer_k_quant_cache);

}  // namespace
}  // namespace aiter_like
