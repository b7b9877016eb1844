// Builds the list of parts for kernels/common/write_parts.h, and checks what addresses a cache.
#pragma once

#include <algorithm>

#include "host/numbers.h"
#include "params/parts.h"

namespace aiter_like {

inline constexpr DType kFp8Types[] = {DType::kE4M3, DType::kE4M3Fnuz, DType::kE5M2,
                                      DType::kE5M2Fnuz};

// `slots` as addresses in `cache`, whose first two axes are pages and rows of a page.
inline PagedSlots paged_slots(const Call& call, const TensorView& slots, const TensorView& cache) {
  check(slots).shape({any("tokens")}).dtype(kIndexTypes);
  const int capacity = call.count("pages * page_size", cache.size(0) * cache.size(1));
  return {indices(slots),
          call.bound(slots, capacity, "holds a slot past the cache; that token was skipped"),
          FastDiv::by(cache.size(1))};
}

// The same, for an op that writes the first len(slots) of its `tokens` rows.
inline PagedSlots leading_slots(const Call& call, const TensorView& slots, const TensorView& cache,
                                Dim tokens) {
  const PagedSlots paged = paged_slots(call, slots, cache);
  const int64_t count = slots.size(0);
  check(slots).require(count <= tokens, "have at most ", tokens, " slots, got ", count);
  return paged;
}

// Two tables of `dtype` or fp32, from which kernels load `pairs` entries at a time.
inline RotaryTables rotary_tables(const Call& call, const TensorView& positions,
                                  const TensorView& cos, const TensorView& sin, DType dtype,
                                  int64_t dim, int pairs, bool is_neox) {
  check(cos)
      .shape({any("max_positions"), Dim("rope_dim/2", dim / 2)})
      .dtype({dtype, DType::kF32})
      .dense_rows(pairs);
  check(sin).shape_of(cos).dtype_of(cos).dense_rows(pairs);
  return {strided<1>(cos), strided<1>(sin),
          call.bound(positions, cos.size(0),
                     "holds a position outside the cos and sin tables; that token was skipped"),
          int(dim), is_neox};
}

inline void check_kv_layout(const Call& call, std::string_view kv_layout) {
  call.require(kv_layout == "NHD" || kv_layout == "HND", "kv_layout must be 'NHD' or 'HND', got '",
               kv_layout, "'");
}

// A cache of [pages, page_size, heads, width] ("NHD") or [pages, heads, page_size, width] ("HND"),
// as the first of the two.
inline TensorView as_nhd(const Call& call, const TensorView& cache, std::string_view kv_layout,
                         Dim pages, Dim page_size, Dim heads, Dim width) {
  check_kv_layout(call, kv_layout);
  if (kv_layout == "NHD") return check(cache).shape({pages, page_size, heads, width}), cache;
  check(cache).shape({pages, heads, page_size, width});
  return transposed(cache, 1, 2);
}

// Entry `index` of axis 1.
inline TensorView half_of(TensorView both, int index) {
  if (both.data) both.data += index * both.stride(1) * both.item_bytes;
  std::shift_left(both.shape + 1, both.shape + both.rank, 1);
  std::shift_left(both.strides + 1, both.strides + both.rank, 1);
  --both.rank;
  return both;
}

// K and V of one of FlashInfer's caches, as "NHD". Without `second`, axis 1 of `first` holds both.
inline std::array<TensorView, 2> nhd_pair(const Call& call, const TensorView& first,
                                          const OptionalTensor& second, std::string_view kv_layout,
                                          Dim heads, Dim k_width, Dim v_width) {
  if (!second) {
    check(first)
        .require(first.rank >= 4 && first.size(1) == 2,
                 "be a pair of tensors, or one with K and V on an axis 1 of size 2")
        .writable();
  }
  const auto nhd = [&](TensorView cache, Dim pages, Dim page_size, Dim width) {
    if (cache.rank == 3) cache = cache.unsqueeze(kv_layout == "HND" ? 2 : 1);  // pages of one row
    return as_nhd(call, cache, kv_layout, pages, page_size, heads, width);
  };
  const TensorView keys =
      nhd(second ? first : half_of(first, 0), any("pages"), any("page_size"), k_width);
  return {keys, nhd(second ? *second : half_of(first, 1), Dim("pages", keys.size(0)),
                    Dim("page_size", keys.size(1)), v_width)};
}

// One scale for all heads, or one for each.
inline StaticScale head_scales(const Call& call, OptionalTensor scales, int64_t heads) {
  if (!scales || scales->numel() == 1) return divided_by(call, scales);
  check(*scales).require(scales->rank == 1 && scales->size(0) == heads,
                         "have one element, or shape [kv_heads=", heads, "], got ", scales->numel(),
                         " elements");
  StaticScale each = divided_by(call, columns(*scales, 0, 1));
  each.head_stride =
      call.count("the stride of a scale", scales->stride(0) * heads) / std::max<int64_t>(heads, 1);
  return each;
}

// The bound on an `indptr` that marks each request's part of `tokens` rows.
inline Bound rows_of(const Call& call, const TensorView& indptr, int64_t tokens) {
  return call.bound(indptr, tokens, "decreases or points outside the tokens");
}

// The first two axes of `cache` are pages and rows of a page.
inline Placement page_table(const Call& call, Dim tokens, const TensorView& batch_indices,
                            const TensorView& positions, const TensorView& kv_indices,
                            const TensorView& kv_indptr, const TensorView& cache) {
  check(batch_indices).shape({tokens}).dtype(kIndexTypes);
  check(positions).shape({tokens}).dtype(kIndexTypes);
  check(kv_indices).shape({any("entries")}).dtype(kIndexTypes);
  check(kv_indptr).shape({any("batch+1")}).dtype(kIndexTypes).at_least(0, 1);
  check(cache).require(cache.size(1) > 0, "have a page size of at least 1");
  return {
      .paged = {.page_size = FastDiv::by(call.count("page_size", cache.size(1)))},
      .batch_indices = indices(batch_indices),
      .positions = indices(positions),
      .indptr = indices(kv_indptr),
      .pages = indices(kv_indices),
      .batch = call.bound(batch_indices, call.count("batch", kv_indptr.size(0) - 1),
                          "holds a request past kv_indptr; that token was skipped"),
      .entries = call.bound(kv_indptr, call.count("len(kv_indices)", kv_indices.size(0)),
                            "decreases or points outside kv_indices; tokens there were skipped"),
      .page_count = call.bound(kv_indices, call.count("pages", cache.size(0)),
                               "holds a page past the cache; that token was skipped"),
      .past_request = call.fault(
          positions, "holds a position outside its request's pages; that token was skipped"),
  };
}

// The rows of `tokens` in `cache`, whose first two axes are pages and rows of a page.
inline RequestRows request_rows(const Call& call, int64_t tokens, const TensorView& block_table,
                                const TensorView& cu_seq_lens, const OptionalTensor& starts,
                                const TensorView& cache) {
  check(cache).require(cache.size(1) > 0, "have a page size of at least 1");
  const auto [batch, max_pages] = check(block_table).dims("batch", "max_pages");
  check(block_table).dtype(kIndexTypes);
  check(cu_seq_lens).shape({Dim("batch+1", batch + 1)}).dtype(kIndexTypes);
  if (starts) check(*starts).shape({batch}).dtype(kIndexTypes);
  return {
      .page_table = strided<2>(block_table),
      .indptr = indices(cu_seq_lens),
      .starts = indices(starts),
      .rows = rows_of(call, cu_seq_lens, tokens),
      .table_width =
          call.bound(starts ? *starts : cu_seq_lens, max_pages,
                     "holds a range that block_table does not cover; those tokens were skipped"),
      .page_count = call.bound(block_table, call.count("pages", cache.size(0)),
                               "holds a page past the cache; its tokens were skipped"),
      .page_size = FastDiv::by(call.count("page_size", cache.size(1))),
      .batch = call.count("batch", batch),
  };
}

// What vLLM's and aiter's `kv_cache_dtype` asks for: "auto" copies, and the others cast to fp8.
class CacheDType {
 public:
  // `bytes_are_fnuz` is the e4m3 format of a uint8 cache.
  CacheDType(const Call& call, std::string_view name, bool bytes_are_fnuz)
      : call_(call), name_(name), e4m3_(bytes_are_fnuz ? DType::kE4M3Fnuz : DType::kE4M3) {
    call.require(name == "auto" || name == "fp8" || name == "fp8_e4m3" || name == "fp8_e5m2",
                 "kv_cache_dtype must be 'auto', 'fp8', 'fp8_e4m3' or 'fp8_e5m2', got '", name,
                 "'");
  }

  // `cache` with the dtype that `input` is stored in.
  TensorView of(TensorView cache, const TensorView& input) const {
    using enum DType;
    if (name_ == "auto") return check(cache).dtype_of(input), cache;
    check(input).dtype(k16Bit);
    check(cache).dtype({kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz, kU8});
    if (name_ == "fp8_e4m3") check(cache).dtype({kE4M3, kE4M3Fnuz, kU8});
    if (name_ == "fp8_e5m2") check(cache).dtype({kE5M2, kE5M2Fnuz, kU8});
    if (cache.dtype == kU8) cache.dtype = name_ == "fp8_e5m2" ? kE5M2 : e4m3_;
    return cache;
  }

  StaticScale scale(const OptionalTensor& divisor, int64_t heads) const {
    return name_ == "auto" ? StaticScale{} : head_scales(call_, divisor, heads);
  }

 private:
  const Call& call_;
  std::string_view name_;
  DType e4m3_;
};

enum class Rotation { kNone, kNeox, kInterleaved };

inline Rotation rotation(bool is_neox) {
  return is_neox ? Rotation::kNeox : Rotation::kInterleaved;
}

class PartList {
 public:
  // Fills `params`, which starts as zeros.
  PartList(const Call& call, PartsParams& params, int64_t tokens) : call_(call), p_(params) {
    p_.is_aligned = true;
    p_.tokens = call.count("tokens", tokens);
  }

  struct Options {
    Rotation rotation = Rotation::kNone;
    StaticScale scale = {};  // used only if `to` is fp8
  };

  // `from` is [tokens, heads, width], and `to` the same or [pages, page_size, heads, width]. The
  // caller has checked their shapes and dtypes.
  void add(TensorView from, TensorView to, Options options) {
    check(from).dense_rows();
    check(to).dense_rows().writable();
    if (from.numel() == 0) return;
    if (from.item_bytes != 2) from = as_16_bit(from), to = as_16_bit(to);
    const int width = call_.count("the width", from.size(2));
    const int row_items = ceil_div(width, Part::kItemElements);
    const int half =
        options.rotation == Rotation::kNeox ? width / 2 : std::min(row_items * kChunk, width);
    if (options.rotation != Rotation::kNone) {
      p_.pairs = width / 2;
      p_.is_neox = options.rotation == Rotation::kNeox;
    }
    p_.dtype = from.dtype;
    p_.is_aligned &= width % kChunk == 0 && half % kChunk == 0 && has_dense_rows(from, kChunk) &&
                     has_dense_rows(to, kChunk);
    p_.parts[count_++] = {
        .from = strided<2>(from),
        .to = strided<3>(to.rank == 4 ? to : to.unsqueeze(1)),
        .scale = is_fp8(to.dtype) ? options.scale : StaticScale{},
        .row_items = FastDiv::by(row_items),
        .heads = call_.count("heads", from.size(1)),
        .width = width,
        .half = half,
        .rotates = options.rotation != Rotation::kNone,
        .is_paged = to.rank == 4,
    };
    p_.token_items = call_.count("heads * width / 16", p_.token_items + from.size(1) * row_items);
    call_.count("tokens * heads * width / 16", int64_t{p_.tokens} * p_.token_items);
  }

 private:
  static constexpr int kChunk = Part::kItemElements / 2;

  // A plain copy moves any dtype as 16-bit words.
  static TensorView as_16_bit(TensorView view) {
    if (view.item_bytes == 1) {
      check(view).dense_rows(2).require(view.size(-1) % 2 == 0, "have an even width, got ",
                                        view.size(-1));
    }
    for (int axis = 0; axis < view.rank - 1; ++axis) {
      view.strides[axis] = view.strides[axis] * view.item_bytes / 2;
    }
    view.shape[view.rank - 1] = view.size(-1) * view.item_bytes / 2;
    view.strides[view.rank - 1] = 1;
    view.item_bytes = 2;
    view.dtype = DType::kBF16;
    return view;
  }

  const Call& call_;
  PartsParams& p_;
  int count_ = 0;
};

}  // namespace aiter_like
