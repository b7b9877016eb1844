// Checks that dense and sparse MLA share.
#pragma once

#include <cmath>

#include "host/schedule.h"
#include "params/mla.h"

namespace aiter_like {

// The tensors behind one RowSource.
struct SourceTensors {
  const TensorView& latent;
  const OptionalTensor& rope;
  const OptionalTensor& latent_scale;
  const OptionalTensor& rope_scale;
  const char* latent_scale_name;
  const char* rope_scale_name;
};

// The 16-bit type that the products are computed in: the inputs' own, if any has one.
inline DType operand_dtype(std::initializer_list<SourceTensors> sources, const TensorView& out) {
  const auto is_16_bit = [](const TensorView& t) { return std::ranges::count(k16Bit, t.dtype); };
  for (const SourceTensors& source : sources) {
    if (is_16_bit(source.latent)) return source.latent.dtype;
    if (source.rope && is_16_bit(*source.rope)) return source.rope->dtype;
  }
  return is_16_bit(out) ? out.dtype : DType::kBF16;
}

inline RowField checked_field(const TensorView& data, const OptionalTensor& scale,
                              const char* scale_name, DType dtype) {
  using enum DType;
  check(data).dtype({dtype, kE4M3, kE4M3Fnuz}).dense_rows(16 / data.item_bytes);
  const int width = data.size(2);
  RowField field{strided<2>(data), {}, FastDiv::by(width), width};
  if (!is_fp8(data.dtype)) return field;
  check(data).require(scale.has_value(), "come with ", scale_name, ", since it is fp8");
  if (scale->rank < 3) {
    check(*scale).one_element().dtype({kF32});
    field.scales = {scale->data, {}, kF32};
    return field;
  }
  check(*scale).shape({data.size(0), data.size(1), any("groups")}).dtype({kF32, kE8M0, kU8});
  const int64_t groups = scale->size(2);
  check(*scale).require(groups > 0 && width % (groups * kMLALeastGroup) == 0, "cut ", data.name,
                        "'s ", width, " columns into equal groups of a multiple of ",
                        kMLALeastGroup, ", got ", groups, " groups");
  field.scales = strided<3>(*scale);
  field.group_size = FastDiv::by(width / groups);
  return field;
}

inline RowSource checked_source(const SourceTensors& t, Dim outer, Dim inner, Dim latent_dim,
                                Dim rope_dim, DType dtype) {
  check(t.latent).shape({outer, inner, latent_dim});
  check(t.latent).require(is_fp8(t.latent.dtype) || !t.latent_scale, "be fp8 if ",
                          t.latent_scale_name, " is given, got ", t.latent.dtype);
  check(t.latent).require(t.rope || rope_dim == 0, "come with a rope part of ", rope_dim);
  RowSource source{checked_field(t.latent, t.latent_scale, t.latent_scale_name, dtype), {}};
  const bool has_rope_scale = t.rope_scale && &t.rope_scale != &t.latent_scale;
  if (has_rope_scale) check(*t.rope_scale).one_element().dtype({DType::kF32});
  if (!t.rope) return source;
  check(*t.rope).shape(
      {Dim(outer.name, t.latent.size(0)), Dim(inner.name, t.latent.size(1)), rope_dim});
  if (has_rope_scale) {
    check(*t.rope).require(is_fp8(t.rope->dtype), "be fp8 if ", t.rope_scale_name,
                           " is given, got ", t.rope->dtype);
  }
  if (rope_dim == 0) return source;
  if (is_fp8(t.rope->dtype) && t.rope_scale) check(*t.rope_scale).one_element();
  source.rope = checked_field(*t.rope, t.rope_scale, t.rope_scale_name, dtype);
  return source;
}

struct QueryDims {
  Dim tokens, heads, latent, rope, value;
};

inline QueryDims checked_query_dims(const Call& call, const TensorView& q_nope,
                                    const OptionalTensor& q_pe, const TensorView& out,
                                    double sm_scale, bool value_includes_pe) {
  using enum DType;
  const auto [tokens, heads, latent] = check(q_nope).dims("tokens", "heads", "latent_dim");
  check(q_nope)
      .dtype({kBF16, kF16, kE4M3, kE4M3Fnuz})
      .require(latent > 0 && latent <= kMLAMaxLatent && latent % 64 == 0,
               "have a width that is a multiple of 64, up to ", kMLAMaxLatent, ", got ",
               latent.size);
  check(out).dtype(k16Bit);
  if (!is_fp8(q_nope.dtype)) check(out).dtype_of(q_nope);
  const Dim rope("rope_dim", q_pe ? check(*q_pe).dims("tokens", "heads", "rope_dim")[2].size : 0);
  call.require(rope == 0 || rope == 32 || rope == 64, "q_pe must be 0, 32 or 64 wide, got ",
               rope.size);
  const Dim value("value_dim", latent + (value_includes_pe ? rope.size : 0));
  call.require(value <= kMLAMaxValue, "value_includes_pe needs latent_dim + rope_dim of at most ",
               kMLAMaxValue, ", got ", value.size);
  call.require(std::isnormal(float(sm_scale)) && sm_scale > 0,
               "sm_scale must be positive and finite, got ", sm_scale);
  return {tokens, heads, latent, rope, value};
}

inline ScheduleShape mla_shape(const Call& call, const Requests& requests, const MLATile& tile) {
  ScheduleShape shape = schedule_shape(requests, tile.rows, tile.keys,
                                       call.stream().compute_units * tile.blocks_per_unit);
  shape.has_cheap_splits = tile.has_cheap_splits;
  return shape;
}

// Scales for groups of columns are part of a cache, where unused ones may hold anything.
inline ScaleTensors single_scales(const Call& call,
                                  std::initializer_list<const OptionalTensor*> tensors) {
  return scale_tensors(call, tensors, 2);
}

// The tile and the element formats.
template <int kCaches>
Features mla_features(const MLACore<kCaches>& p) {
  Features features = tile_feature(p.schedule.shape.tile_rows);
  for (const auto& [latent, rope] : p.sources)
    features |=
        format_feature(latent.data.dtype) | (rope.width ? format_feature(rope.data.dtype) : 0);
  return features;
}

}  // namespace aiter_like
