// Gathers MLA cache entries and dequantises them.
//
//   latent, scales, pe [pages, page_size, kv_heads, ...]  ->  out [tokens, kv_heads, latent + rope]
//
// A subwarp takes one (token, head) row, a few chunks per lane at a time. A padding slot, or
// one past the cache, gives zeros. Bound by memory.
#pragma once

#include "kernels/common/row.h"
#include "params/cache.h"

namespace aiter_like {

template <class X, class Row, int kBlockThreads>
struct GatherMLACache {
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kRowsPerBlock = kThreads / Row::kLanes;

  static void launch(const GatherMLACacheParams& p, const Stream& stream) {
    launch_kernel<GatherMLACache>({ceil_div(p.rows, kRowsPerBlock)}, p, stream);
  }

  static AL_DEVICE Floats<kChunk> widen_as(DType dtype, const Packed<X, kChunk>& bits) {
    return dtype == DType::kBF16 ? widen(bit_cast<Packed<bf16, kChunk>>(bits))
                                 : widen(bit_cast<Packed<fp16, kChunk>>(bits));
  }

  static AL_DEVICE void convert_row(X* out, const Strided<3>& from, const X* row, int width) {
    for (int start = 0; start < width; start += Row::kWidth) {
      const auto raw = Row::load_row(row + start, width - start);
      AL_UNROLL
      for (int c = 0; c < Row::kChunks; ++c) {
        const int column = start + Row::column(c);
        if (column < width) store(out + column, narrow<X>(widen_as(from.dtype, raw[c])));
      }
    }
  }

  static AL_DEVICE void run(const GatherMLACacheParams& p) {
    const int row = blockIdx.x * kRowsPerBlock + Row::subwarp();
    if (row >= p.rows) return;
    const auto [token, head] = p.heads.divmod(row);
    X* const out = p.out.at<X>(token, head);
    const int64_t slot = p.paged.slots[token];
    if (!p.paged.capacity.holds_unless_padding(slot)) {
      for (int i = Row::column(0); i < p.latent_dim + p.rope_dim; i += Row::kLanes * kChunk) {
        store(out + i, Packed<X, kChunk>{});
      }
      return;
    }
    const auto [page, page_row] = p.paged.page_size.divmod(slot);

    convert_row(out + p.latent_dim, p.pe, p.pe.at<X>(page, page_row, head), p.rope_dim);
    if (!p.scales) {
      return convert_row(out, p.latent, p.latent.at<X>(page, page_row, head), p.latent_dim);
    }
    for (int start = 0; start < p.latent_dim; start += Row::kWidth) {
      const auto quantized =
          Row::load_row(p.latent.at<fp8>(page, page_row, head) + start, p.latent_dim - start);
      Floats<Row::kChunks> scale;
      AL_UNROLL
      for (int c = 0; c < Row::kChunks; ++c) {
        const int column = start + Row::column(c);
        const int group = p.group_size.div(column < p.latent_dim ? column : 0);
        scale[c] = load_scale(p.scales.at(page, page_row, head, group), p.scales.dtype);
      }
      AL_UNROLL
      for (int c = 0; c < Row::kChunks; ++c) {
        const int column = start + Row::column(c);
        if (column >= p.latent_dim) break;
        store(out + column, narrow<X>(from_e4m3(quantized[c], p.latent.dtype) * scale[c]));
      }
    }
  }
};

}  // namespace aiter_like
