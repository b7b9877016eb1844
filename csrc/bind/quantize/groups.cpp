#include "params/quantize.h"

#include "host/groups.h"
#include "host/packed_pages.h"
#include "host/parts.h"

namespace aiter_like {
namespace {

using enum DType;

constexpr int kChunk = 8;  // what rows of 16-bit inputs must be aligned to, in elements

using Side = GroupQuantParams::Side;

// From [pages, page_size, heads], whose rows are dense.
QuantizedRuns dense_runs(const Strided<3>& rows) {
  const auto [page, row, head] = rows.byte_stride;
  const int run_bytes = kQuantizedRun / (rows.dtype == kE2M1x2 ? 2 : 1);
  return {{rows.data, {page, row, 0, head, run_bytes}, rows.dtype},
          FastDiv::by(1),
          0,
          has_16_byte_rows(rows)};
}

QuantizedRuns runs_of(const QuantizedRows& rows) {
  const auto [page, row] = rows.byte_stride;
  QuantizedRuns runs = dense_runs({rows.data, {page, row, 0}, rows.dtype});
  if (rows.is_preshuffled) {
    constexpr int kTile = kQuantizedRun;
    runs.tile_rows = FastDiv::by(kTile);
    runs.byte_stride[1] = kTile * row, runs.byte_stride[2] = kTile,
    runs.byte_stride[4] = kTile * kTile;
  }
  return runs;
}

// From [pages, page_size, groups].
GroupScales one_heads_scales(const Strided<3>& scales) {
  const auto [page, row, group] = scales.byte_stride;
  return {{scales.data, {page, row, 0}, scales.dtype}, uint32_t(group), uint32_t(4 * group)};
}

// `input` is [tokens, (heads,) width].
Side side_of(const Call& call, const TensorView& input, const QuantizedRuns& quantized,
             const GroupScales& scales, int log2_group) {
  return {.input = strided<2>(with_head_axis(input)),
          .quantized = quantized,
          .scales = scales,
          .width = call.count("the width", input.size(-1)),
          .log2_group_size = log2_group};
}

// Fills in the rest of `p`, once its sides and tail are set.
void launch_group_quant(const Call& call, GroupQuantParams p, int64_t tokens, int64_t heads,
                        float least_amax, bool rounds_up) {
  const int log2_group = std::max(p.sides[0].log2_group_size, p.sides[1].log2_group_size);
  const int64_t width = int64_t{std::max(p.sides[0].width, p.sides[1].width)} + p.tail_width;
  p.row_runs = FastDiv::by(round_up(width, 1 << log2_group) / kQuantizedRun);
  call.count("tokens * heads * width / 16", tokens * heads * p.row_runs.divisor);
  p.sides[0].quantized.is_aligned &= has_16_byte_rows(p.tail_out);
  p.rule = ScaleRule::for_dtype(p.sides[0].quantized.dtype, least_amax, rounds_up);
  p.heads = FastDiv::by(heads);
  p.tokens = heads ? int(tokens) : 0;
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
  const TensorView written =
      written_scales(as_rows(scales), rows, width, group_size, shuffle_scale);
  const GroupQuantParams p{
      .sides = {side_of(call, as_rows(input), runs_of({strided<2>(as_rows(out).unsqueeze(1))}),
                        group_scales(written.unsqueeze(1)), log2_group)},
      .token_limit = num_rows ? num_rows->as<int32_t>() : nullptr,
      .limit_factor = call.count("num_rows_factor", num_rows_factor),
  };
  launch_group_quant(call, p, rows, 1, 1e-10f, scales.dtype != kF32);
}
AL_EXPORT(dynamic_per_group_scaled_quant);

// ---- Packed caches.

// What follows `slot_mapping` is the format, as PackedFormat in ops/kv_cache/formats.py has it.
AL_OP(quantize_and_cache_mla, const TensorView& kv_c, const OptionalTensor& k_pe,
      const TensorView& kv_cache, const TensorView& slot_mapping, int64_t ckv_block,
      int64_t ckv_offset, int64_t ckv_row, int64_t kpe_block, int64_t kpe_offset, int64_t kpe_row,
      int64_t scale_block, int64_t scale_offset, int64_t scale_row, int64_t entry,
      int64_t latent_dim, int64_t rope_dim, int64_t group_size, int64_t scale_padding, bool is_fp4,
      std::string_view scale_type, bool scales_are_transposed, double least_amax, bool rounds_up) {
  check(kv_c)
      .shape({any("tokens"), Dim("latent_dim", latent_dim)})
      .dtype(k16Bit)
      .dense_rows(kChunk);
  const Dim tokens("tokens", kv_c.size(0));
  call.require(k_pe.has_value() == (rope_dim > 0),
               rope_dim ? "k_pe must be a tensor, as this layout holds the rotary key, got None"
                        : "k_pe must be None, as this layout has no field for it");
  if (k_pe)
    check(*k_pe).shape({tokens, Dim("rope_dim", rope_dim)}).dtype_of(kv_c).dense_rows(kChunk);
  check(kv_cache).dtype({is_fp4 ? kE2M1x2 : kE4M3, kI8, kU8}).writable();
  const PackedPages pages(kv_cache, Dim("entry", entry));
  const DType scale_dtype = scale_type == "fp32" ? kF32 : scale_type == "e4m3" ? kE4M3 : kE8M0;
  const int64_t groups = latent_dim / group_size;
  GroupScales scales =
      one_heads_scales(pages.scales(scale_block, scale_offset, scale_row, scale_dtype));
  if (scales_are_transposed) scales.fifth = 1, scales.second = groups / 4;
  const QuantizedRows values{pages.field(ckv_block, ckv_offset, ckv_row, is_fp4 ? kE2M1x2 : kE4M3)};
  const GroupQuantParams p{
      .sides = {side_of(call, kv_c, runs_of(values), scales,
                        std::countr_zero(uint64_t(group_size)))},
      .tail = strided<1>(k_pe),
      .tail_out = pages.field(kpe_block, kpe_offset, kpe_row, is_fp4 ? kE4M3 : kBF16),
      .placement = {leading_slots(call, slot_mapping, kv_cache, tokens)},
      .tail_width = int(rope_dim),
      .padded_groups = int(groups + scale_padding),
  };
  launch_group_quant(call, p, slot_mapping.size(0), 1, least_amax, rounds_up);
}

// ---- GQA caches, whose values and scales are views of their own.

// Keys or values. `cache` has the axes of `scales`, [pages, page_size, kv_heads, ...], or those
// that `reshape_and_cache` takes.
struct QuantizedKV {
  TensorView input, cache, scales;
  OptionalTensor scale;
  double fixed_scale;
  const char* scale_name;
};

// For fp8 or int8 in the layouts of `reshape_and_cache`.
QuantizedRuns transposed_runs(const TensorView& cache, bool is_key, Dim pages, Dim page_size,
                              Dim heads, Dim width) {
  constexpr Dim x("x", kQuantizedRun);
  const auto& s = cache.strides;
  if (is_key) {
    check(cache).shape({pages, heads, Dim("head_dim/x", width / x), page_size, x}).dense_rows(x);
    return {{cache.data, {s[0], s[3], 0, s[1], s[2]}, cache.dtype}, FastDiv::by(1), 0, true};
  }
  if (cache.rank != 5) {
    check(cache).shape({pages, heads, width, page_size});
    return {{cache.data, {s[0], s[3], 0, s[1], x * s[2]}, cache.dtype}, FastDiv::by(1), s[2]};
  }
  check(cache)
      .require(page_size % x == 0, "have a page size that is a multiple of 16, got ",
               page_size.size)
      .shape({pages, heads, Dim("page_size/x", page_size / x), width, x});
  return {{cache.data, {s[0], s[2], s[4], s[1], x * s[3]}, cache.dtype}, FastDiv::by(x), s[3]};
}

void quantize_kv(const Call& call, const Placement& placement, int64_t tokens,
                 const std::array<QuantizedKV, 2>& both, bool bytes_are_fnuz) {
  const QuantizedKV& keys = both[0];
  const bool is_nvfp4 = keys.scales.dtype == kE4M3,
             is_transposed = !is_nvfp4 && keys.cache.rank == 5;
  const Dim pages("pages", keys.scales.size(0)), page_size("page_size", keys.scales.size(1));
  const Dim heads("kv_heads", keys.input.size(1));
  check(keys.scales).dtype({kE4M3, kF32});
  is_nvfp4 ? check(keys.cache).dtype({kE2M1x2, kU8})
           : check(keys.cache).dtype({kE4M3, kE4M3Fnuz, kI8, kU8});
  const DType stored = is_nvfp4                  ? kE2M1x2
                       : keys.cache.dtype != kU8 ? keys.cache.dtype
                       : bytes_are_fnuz          ? kE4M3Fnuz
                                                 : kE4M3;
  GroupQuantParams p{.placement = placement};
  for (int i = 0; i < 2; ++i) {
    auto [input, cache, scales, scale, fixed_scale, scale_name] = both[i];
    const Dim width("head_dim", input.size(2));
    check(input).dense_rows(kChunk).require(
        width > 0 && width % kQuantizedRun == 0 && width <= kMaxGroupSize,
        "have a width that is a multiple of 16, up to ", kMaxGroupSize, ", got ", width.size);
    check(scales)
        .shape({pages, page_size, heads, is_nvfp4 ? Dim("head_dim/16", width / 16) : Dim(1)})
        .dtype_of(keys.scales)
        .writable();
    check(cache).dtype_of(keys.cache).writable();
    if (!is_transposed) {
      check(cache).shape(
          {pages, page_size, heads, is_nvfp4 ? Dim("head_dim/2", width / 2) : width});
      check(cache).dense_rows(4);
    }
    call.require(is_nvfp4 || (!scale && fixed_scale == 1), scale_name,
                 " must be None with a scale for each token and head");
    cache.dtype = stored;
    p.sides[i] =
        side_of(call, input,
                is_transposed ? transposed_runs(cache, i == 0, pages, page_size, heads, width)
                              : dense_runs(strided<3>(cache)),
                group_scales(scales), std::bit_width(uint64_t(is_nvfp4 ? 16 : width.size) - 1));
    p.sides[i].tensor_scale = head_scales(call, scale, heads);
    p.sides[i].fixed_scale = positive(call, scale_name, fixed_scale);
  }
  constexpr float kLeastScale = 1e-6f;
  const float largest = stored == kI8 ? 127 : stored == kE4M3 ? 448 : 240;
  launch_group_quant(call, p, tokens, heads, kLeastScale * largest, false);
}

// Returns the tokens and the heads.
std::array<Dim, 2> checked_kv(const TensorView& key, const TensorView& value) {
  const auto [tokens, heads, _] = check(key).dims("tokens", "kv_heads", "head_dim");
  check(key).dtype(k16Bit);
  check(value).shape({tokens, heads, any("v_dim")}).dtype_of(key);
  return {tokens, heads};
}

// A tensor's scale is `k_scale` if given, else `k_scale_value`.
AL_OP(quantize_and_cache_kv, const TensorView& key, const TensorView& value,
      const TensorView& key_cache, const TensorView& value_cache, const TensorView& key_scales,
      const TensorView& value_scales, const TensorView& slot_mapping, const OptionalTensor& k_scale,
      double k_scale_value, const OptionalTensor& v_scale, double v_scale_value,
      bool bytes_are_fnuz) {
  const auto [tokens, heads] = checked_kv(key, value);
  check(key_scales).dims("pages", "page_size", "kv_heads", "groups");
  const Placement slots{paged_slots(call, slot_mapping, key_scales)};
  quantize_kv(call, slots, std::min(tokens.size, slot_mapping.size(0)),
              {{{key, key_cache, key_scales, k_scale, k_scale_value, "k_scale"},
                {value, value_cache, value_scales, v_scale, v_scale_value, "v_scale"}}},
              bytes_are_fnuz);
}

// FlashInfer's two forms. Tokens are placed by `slot_mapping`, or else by the next four.
AL_OP(nvfp4_append, const TensorView& append_key, const TensorView& append_value,
      const TensorView& paged_kv_cache, const OptionalTensor& v_cache,
      const TensorView& kv_cache_sf, const OptionalTensor& v_cache_sf,
      const OptionalTensor& slot_mapping, const OptionalTensor& batch_indices,
      const OptionalTensor& positions, const OptionalTensor& kv_indices,
      const OptionalTensor& kv_indptr, const OptionalTensor& k_scale, double k_scale_value,
      const OptionalTensor& v_scale, double v_scale_value, std::string_view kv_layout) {
  const auto [tokens, heads] = checked_kv(append_key, append_value);
  const int64_t d = append_key.size(2), v_dim = append_value.size(2);
  const auto caches = nhd_pair(call, paged_kv_cache, v_cache, kv_layout, heads,
                               Dim("head_dim/2", d / 2), Dim("v_dim/2", v_dim / 2));
  const auto scales = nhd_pair(call, kv_cache_sf, v_cache_sf, kv_layout, heads,
                               Dim("head_dim/16", d / 16), Dim("v_dim/16", v_dim / 16));
  check(kv_cache_sf).dtype({kE4M3});
  call.require(slot_mapping || (batch_indices && positions && kv_indices && kv_indptr),
               "the tokens' indices must be tensors, got None");
  const Placement placement = slot_mapping
                                  ? Placement{leading_slots(call, *slot_mapping, scales[0], tokens)}
                                  : page_table(call, tokens, *batch_indices, *positions,
                                               *kv_indices, *kv_indptr, scales[0]);
  quantize_kv(call, placement, slot_mapping ? slot_mapping->size(0) : tokens.size,
              {{{append_key, caches[0], scales[0], k_scale, k_scale_value, "k_scale"},
                {append_value, caches[1], scales[1], v_scale, v_scale_value, "v_scale"}}},
              false);
}

// ---- The indexer's cache.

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
  check(kv_cache).dtype({kE4M3, kE4M3Fnuz, kU8, kE2M1x2}).writable();
  const bool is_fp4 = IndexerCache::holds_mxfp4(kv_cache, head_dim);
  call.require(!is_fp4 || (quant_block_size == 32 && format == "ue8m0"),
               "an MXFP4 cache needs quant_block_size=32 and scale_fmt='ue8m0', got ",
               quant_block_size, " and '", format, "'");
  IndexerCache cache = is_fp4
                           ? IndexerCache::mxfp4(kv_cache, head_dim, preshuffle)
                           : IndexerCache(kv_cache, head_dim, head_dim >> log2_group, preshuffle);
  if (cache.quantized.dtype == kU8) cache.quantized.dtype = bytes_are_fnuz ? kE4M3Fnuz : kE4M3;
  const GroupQuantParams p{
      .sides = {side_of(call, k, runs_of(cache.quantized), one_heads_scales(cache.scales),
                        log2_group)},
      .placement = {paged_slots(call, slot_mapping, kv_cache)},
  };
  launch_group_quant(call, p, std::min(tokens.size, slot_mapping.size(0)), 1,
                     is_fp4 ? 0x1p-126f : 1e-4f, format == "ue8m0");
}
AL_EXPORT(indexer_k_quant_and_cache);

void cp_gather_indexer_k_quant_cache(const Call& call, const TensorView& kv_cache,
                                     const TensorView& dst_k, const TensorView& dst_scale,
                                     const TensorView& block_table, const TensorView& cu_seq_lens,
                                     bool preshuffle) {
  const auto [tokens, head_dim] = check(dst_k).dims("tokens", "head_dim");
  check(kv_cache).dtype({kE4M3, kE4M3Fnuz, kU8, kE2M1x2});
  check(dst_k).dtype({kE4M3, kE4M3Fnuz, kU8, kE2M1x2}).dense_rows(4).writable();
  if (kv_cache.dtype != kU8) check(dst_k).dtype({kv_cache.dtype, kU8});
  check(dst_scale).shape({tokens, any("groups")}).dtype({kF32, kU8, kE4M3, kE4M3Fnuz, kE8M0});
  check(dst_scale).dense_rows(4 / dst_scale.item_bytes).writable();
  const int64_t scale_bytes = dst_scale.size(1) * dst_scale.item_bytes, groups = scale_bytes / 4;
  check(dst_scale).require(scale_bytes % 4 == 0 && groups > 0 && head_dim > 0 &&
                               head_dim % (groups * kQuantizedRun) == 0,
                           "hold fp32 scales that split ", head_dim, " into multiples of 16, got ",
                           scale_bytes, " bytes a row");
  const IndexerCache cache(kv_cache, head_dim, groups, preshuffle);
  call.count("head_dim * 16", head_dim * 16);
  launch(
      GatherQuantizedParams{
          .quantized = cache.quantized,
          .scales = cache.scales,
          .quantized_out = strided<1>(dst_k),
          .scales_out = strided<1>(dst_scale),
          .requests = request_rows(call, tokens, block_table, cu_seq_lens, {}, kv_cache),
          .token_runs = FastDiv::by(head_dim / kQuantizedRun),
          .tokens = call.count("tokens", tokens),
          .groups = int(groups),
          .is_aligned = has_16_byte_rows(cache.quantized) && has_16_byte_rows(strided<1>(dst_k)),
      },
      call.stream());
}
AL_EXPORT(cp_gather_indexer_k_quant_cache);

}  // namespace
}  // namespace aiter_like
