// The scales of MLA's fp8 rows.
#pragma once

#include "kernels/common/fp8.h"
#include "params/mla.h"

namespace aiter_like {

constexpr int kFp8PerLoad = 16;

// From a row's first scale to that of a column.
AL_DEVICE int64_t scale_offset(const RowField& field, int column) {
  return uint32_t(field.group_size.div(column)) * field.scales.byte_stride[2];
}

// A column's scale comes in two steps, so that nothing waits for the load.
AL_DEVICE uint32_t load_scale_bits(const RowField& field, const char* of_row, int column) {
  const void* const scale = of_row + scale_offset(field, column);
  return field.scales.dtype == DType::kF32 ? *static_cast<const uint32_t*>(scale)
                                           : *static_cast<const uint8_t*>(scale);
}

AL_DEVICE float scale_value(const RowField& field, uint32_t bits) {
  // E8M0::value() with no branch: byte 0 is subnormal, and 255 is NaN.
  const uint32_t e8m0 = max(bits << 23, 1u << 22) | (bits + 1) >> 8;
  return bit_cast<float>(field.scales.dtype == DType::kF32 ? bits : e8m0);
}

// For products of unscaled fp8, where each field has a single scale.
struct ProductScales {
  float score, value = 1;
  float rope = 1;  // of a key's rope part, relative to its latent part

  static AL_DEVICE ProductScales of(const MLAParams& p) {
    const auto scale = [](const RowField& field) { return *field.scales.at<float>(0, 0, 0); };
    const RowSource& cache = p.sources[p.kCache];
    const float latent = scale(cache.latent);
    const ProductScales scales{p.sm_scale * scale(p.sources[p.kQueries].latent) * latent, latent,
                               cache.rope.width ? scale(cache.rope) / latent : 1};
    return move_words(scales, uniform);
  }
};

template <class X>
AL_DEVICE Packed<X, 8> dequantize(uint32_t low, uint32_t high, DType dtype, float scale) {
  return narrow<X>(from_e4m3(Packed<fp8, 8>{low, high}, dtype) * scale);
}

}  // namespace aiter_like
