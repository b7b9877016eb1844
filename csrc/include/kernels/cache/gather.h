// Gathers cache entries and dequantises them.
//
//   values, scales [pages, page_size, kv_heads, ...], of two fields  ->  out [tokens, kv_heads,
//   width]
//
// A subwarp takes one (token, head) row, a few chunks per lane at a time. A token with no place in
// the cache gives zeros. Bound by memory.
#pragma once

#include "kernels/common/chunk.h"
#include "kernels/common/fp4.h"
#include "kernels/common/placement.h"
#include "kernels/common/row.h"
#include "params/quantize.h"

namespace aiter_like {

template <class X, class Row, int kBlockThreads, int kResidentBlocks>
struct GatherCache {
  using Params = GatherCacheParams;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = kResidentBlocks;
  static constexpr int kRowsPerBlock = kThreads / Row::kLanes;

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<GatherCache>({ceil_div(p.rows, kRowsPerBlock)}, p, stream);
  }

  static AL_DEVICE Floats<kChunk> widen_bytes(DType dtype, const Packed<fp8, kChunk>& bytes) {
    if (dtype == DType::kE4M3 || dtype == DType::kE4M3Fnuz) return from_e4m3(bytes, dtype);
    Floats<kChunk> values;
    AL_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const uint8_t byte = bytes.word[i / 4] >> i % 4 * 8;
      values[i] = dtype == DType::kI8 ? int8_t(byte) : widen(fp16{uint16_t(byte << 8)});  // e5m2
    }
    return values;
  }

  // Each access takes a `Raw`, which `decode` makes the values of a chunk.
  template <class Raw, class Decode>
  static AL_DEVICE void convert(const Params::Field& field, Place place, int head, float factor,
                                X* out, Decode decode) {
    constexpr bool kIsQuantized = sizeof(Raw) < 2 * kChunk;
    const char* const row = field.values.at(place.page, place.row, head);
    AL_NO_UNROLL
    for (int start = 0; start < field.width; start += Row::kWidth) {
      Array<Raw, Row::kChunks> raw;
      const auto column = [&](int c) { return min(start + Row::column(c), field.width - kChunk); };
      const auto load_values = [&](bool is_aligned) {
        AL_UNROLL
        for (int c = 0; c < Row::kChunks; ++c)
          raw[c] = load_run<Raw>(row + uint32_t(column(c)) / kChunk * sizeof(Raw), is_aligned);
      };
      sizeof(Raw) != kChunk || field.is_aligned ? load_values(true) : load_values(false);
      auto factors = filled<Row::kChunks>(factor);
      const auto scale_as = [&]<class T>(T, DType dtype) {
        AL_UNROLL
        for (int c = 0; c < Row::kChunks; ++c) {
          const char* const at =
              field.scales.of(place.page, place.row, head, field.group_size.div(column(c)));
          factors[c] *= group_scale(dtype, *reinterpret_cast<const T*>(at));
        }
      };
      if (kIsQuantized && field.scales) {
        using enum DType;
        field.scales.dtype == kF32    ? scale_as(uint32_t{}, kF32)
        : field.scales.dtype == kE4M3 ? scale_as(uint8_t{}, kE4M3)
                                      : scale_as(uint8_t{}, kE8M0);
      }
      AL_UNROLL
      for (int c = 0; c < Row::kChunks; ++c) {
        if (start + Row::column(c) >= field.width) break;
        store(out + column(c),
              narrow<X>(kIsQuantized ? decode(raw[c]) * factors[c] : decode(raw[c])));
      }
    }
  }

  static AL_DEVICE void run(const Params& p) {
    if (const RequestRows& all = p.requests; all.indptr) {
      check_indptr(all.indptr, all.batch, all.rows, int64_t{blockIdx.x} * kThreads + threadIdx.x,
                   int64_t{gridDim.x} * kThreads);
    }
    const int row = blockIdx.x * kRowsPerBlock + Row::subwarp();
    if (row >= p.rows) return;
    const auto [token, head] = p.heads.divmod(row);
    X* const out = p.out.at<X>(token, head);
    const float factor = p.scale.load(head);
    const Place place =
        p.paged.slots ? place_of(p.paged, p.paged.slots[token]) : place_of(p.requests, token);
    if (!place || !p.scale.admits(factor)) {
      const int width = p.fields[0].width + p.fields[1].width;
      AL_NO_UNROLL
      for (int i = Row::column(0); i < width; i += Row::kLanes * kChunk)
        store(out + i, Packed<X, kChunk>{});
      return;
    }
    AL_NO_UNROLL
    for (const Params::Field& field : p.fields) {
      if (field.width == 0) continue;
      const DType dtype = field.values.dtype;
      const auto as = [&, head = head]<class Raw>(Raw, auto decode) {
        convert<Raw>(field, place, head, factor, out + field.out_column, decode);
      };
      if (dtype == kNativeE4M3) {
        as(Packed<fp8, kChunk>{}, [](const auto& bytes) { return from_e4m3(bytes, kNativeE4M3); });
      } else if (dtype == DType::kE2M1x2) {
        as(uint32_t{}, [](uint32_t codes) { return from_e2m1(codes); });
      } else if (dtype == DType::kBF16 || dtype == DType::kF16) {
        as(Packed<fp16, kChunk>{}, [&](const auto& bits) {
          return dtype == DType::kF16 ? widen(bits) : widen(bit_cast<Packed<bf16, kChunk>>(bits));
        });
      } else {
        as(Packed<fp8, kChunk>{}, [&](const auto& bytes) { return widen_bytes(dtype, bytes); });
      }
    }
  }
};

}  // namespace aiter_like
