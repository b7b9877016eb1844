// Packed caches: [pages, page_size, entry] bytes, whose fields are laid out page by page.
#pragma once

#include "host/call.h"
#include "params/quantize.h"

namespace aiter_like {

template <int kRank>
bool has_16_byte_rows(const Strided<kRank>& rows) {
  int64_t starts = reinterpret_cast<intptr_t>(rows.data);
  for (const int64_t stride : rows.byte_stride) starts |= stride;
  return starts % 16 == 0;
}

class PackedPages {
 public:
  PackedPages(const TensorView& cache, Dim entry)
      : cache_(cache.rank == 4 && cache.size(2) == 1 ? transposed(cache, 2, 3) : cache) {
    if (cache.rank == 4 && cache.size(2) == 1) cache_.rank = 3;
    check(cache_).shape({any("pages"), any("page_size"), entry}).dense_rows(4);
    check(cache_).require(page_size() <= 1 || cache_.stride(1) == entry || cache_.numel() == 0,
                          "have contiguous pages, got rows ", cache_.stride(1), " bytes apart");
  }

  int64_t page_size() const { return cache_.size(1); }

  // A page is a list of blocks, each with a row for every token. This is the field `offset` bytes
  // into the rows of a block, when the blocks before that take `block` bytes a token.
  Strided<2> field(int64_t block, int64_t offset, int64_t row_bytes, DType dtype) const {
    char* const data = cache_.data ? cache_.data + block * page_size() + offset : nullptr;
    return {data, {cache_.stride(0), row_bytes}, dtype};
  }

  Strided<3> scales(int64_t block, int64_t offset, int64_t row_bytes, DType dtype) const {
    return {field(block, offset, row_bytes, dtype).data,
            {cache_.stride(0), row_bytes, dtype == DType::kF32 ? 4 : 1},
            dtype};
  }

 private:
  TensorView cache_;
};

// A page holds all its values, then all their scales: fp32 for fp8, and e8m0 for MXFP4.
struct IndexerCache {
  PackedPages pages;
  QuantizedRows quantized;
  Strided<3> scales;

  IndexerCache(const TensorView& cache, int64_t width, int64_t groups, bool preshuffle)
      : pages(cache, Dim("head_dim+4*groups", width + 4 * groups)),
        quantized{pages.field(0, 0, width, cache.dtype), preshuffle},
        scales(pages.scales(width, 0, 4 * groups, DType::kF32)) {
    check(cache).require(!preshuffle || pages.page_size() % kQuantizedRun == 0,
                         "have a page size that is a multiple of 16 with preshuffle, got ",
                         pages.page_size());
  }

  static bool holds_mxfp4(const TensorView& cache, int64_t width) {
    return cache.dtype == DType::kE2M1x2 ||
           (cache.dtype == DType::kU8 && cache.rank > 0 && cache.size(-1) == mxfp4_bytes(width));
  }

  static IndexerCache mxfp4(const TensorView& cache, int64_t width, bool preshuffle) {
    check(cache).require(!preshuffle, "be fp8 with preshuffle, got MXFP4");
    return {cache, width};
  }

 private:
  IndexerCache(const TensorView& cache, int64_t width)
      : pages(cache, Dim("17*head_dim/32", mxfp4_bytes(width))),
        quantized{pages.field(0, 0, width / 2, DType::kE2M1x2), false},
        scales(pages.scales(width / 2, 0, width / 32, DType::kE8M0)) {}
};

}  // namespace aiter_like
