// The scales of MLA's quantised rows.
#pragma once

#include "dequantize.h"
#include "params/mla.h"

namespace aiter_like {

constexpr int kFp8PerLoad = 16;

// From a row's first scale to that of a column.
AL_DEVICE int64_t scale_offset(const RowField& field, int column) {
  const uint32_t group = field.group_size.div(column);
  return group * field.scales.byte_stride[2] + int(group / 4) * field.scale_skip;
}

// A column's scale comes in two steps, so that nothing waits for the load.
AL_DEVICE uint32_t load_scale_bits(const RowField& field, const char* of_row, int column) {
  const void* const scale = of_row + scale_offset(field, column);
  return field.scales.dtype == DType::kF32 ? *static_cast<const uint32_t*>(scale)
                                           : *static_cast<const uint8_t*>(scale);
}

// Of fp8, without what is deferred.
AL_DEVICE float scale_value(const RowField& field, uint32_t bits) {
  return scale_value(field.scales.dtype, bits & field.scale_mask);
}

AL_DEVICE float single_scale(const RowField& field) { return *field.scales.at<float>(0, 0, 0); }

// From 1 up to 2.
AL_DEVICE float deferred_scale(const RowField& field) {
  if (!field.defers_scale()) return 1;
  const uint32_t bits = bit_cast<uint32_t>(single_scale(field));
  return bit_cast<float>((bits & ~field.scale_mask) | bit_cast<uint32_t>(1.f));
}

// What the products lack, if their operands lack `scale(field)`.
struct ProductScales {
  float score = 1, value = 1;
  float rope = 1;  // of the rope parts' product, relative to the latent parts'

  static AL_DEVICE ProductScales of(const auto& p, auto scale) {
    const RowSource &queries = p.sources[p.kQueries], &cache = p.sources[p.kCache];
    const float value = scale(cache.latent), latent = scale(queries.latent) * value;
    const float rope = cache.rope.width ? scale(queries.rope) * scale(cache.rope) : latent;
    return {latent, value, rope == latent ? 1 : rope * fast_reciprocal(latent)};
  }

  static AL_DEVICE ProductScales whole(const auto& p) {
    return of(p, [](const RowField& field) { return single_scale(field); });
  }
};

// The products are of whole rows. If the rope parts need another factor, their product is added
// once more, between multiplications by `before_rope` and by `score`.
struct DeferredScales {
  float score, value, before_rope;

  static AL_DEVICE DeferredScales of(const auto& p) {
    const auto [score, value, rope] =
        ProductScales::of(p, [](const RowField& field) { return deferred_scale(field); });
    if (rope == 1) return {score, value, 0};
    return {score * (rope - 1), value, fast_reciprocal(rope - 1)};
  }

  // For a whole wave.
  template <class Row, int kRows>
  AL_DEVICE void apply(Array<Row, kRows>& sums, auto add_rope) const {
    const auto multiply = [&](float factor) {
      AL_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r] = sums[r] * factor;
    };
    if (uniform(bit_cast<int>(before_rope))) multiply(before_rope), add_rope();
    multiply(score);
  }
};

template <class X>
AL_DEVICE Packed<X, 8> dequantize(uint32_t low, uint32_t high, DType dtype, float scale) {
  return narrow<X>(from_e4m3(Packed<fp8, 8>{low, high}, dtype) * scale);
}

// 16 values of fp4.
template <class X>
AL_DEVICE Packed<X, 16> dequantize_e2m1(const RowField& field, Packed<fp8, 8> codes,
                                        uint32_t scale_bits) {
  const float scale = group_scale(field.scales.dtype, scale_bits);
  const bool is_e8m0 = field.scales.dtype != DType::kE4M3;
  return bit_cast<Packed<X, 16>>(
      Array<Packed<X, 8>, 2>{scaled_e2m1<X>(codes.word[0], scale, is_e8m0),
                             scaled_e2m1<X>(codes.word[1], scale, is_e8m0)});
}

}  // namespace aiter_like
