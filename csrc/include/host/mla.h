// Checks that dense and sparse MLA share.
#pragma once

#include <cmath>

#include "host/numbers.h"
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

inline bool is_quantized(const TensorView& t) {
  return is_fp8(t.dtype) || t.dtype == DType::kE2M1x2;
}

inline int values_per_element(const TensorView& t) { return t.dtype == DType::kE2M1x2 ? 2 : 1; }

// [outer, inner, groups], or with the groups in fours, [outer, inner, groups / 4, 4].
inline void add_group_scales(RowField& field, const TensorView& data, const TensorView& scale) {
  using enum DType;
  const Dim outer = data.size(0), inner = data.size(1);
  const bool is_in_fours = scale.rank == 4;
  is_in_fours ? check(scale).shape({outer, inner, any("groups/4"), 4})
              : check(scale).shape({outer, inner, any("groups")});
  check(scale).dtype({field.is_fp4() ? kE4M3 : kF32, kE8M0, kU8});
  const int64_t groups = scale.size(2) * (is_in_fours ? 4 : 1);
  const int least = field.is_fp4() ? kMLALeastGroup : 2 * kMLALeastGroup;
  check(scale).require(groups > 0 && field.width % (groups * least) == 0, "cut ", data.name, "'s ",
                       field.width, " columns into equal groups of a multiple of ", least, ", got ",
                       groups, " groups");
  const auto bytes = [&](int axis) { return scale.stride(axis) * scale.item_bytes; };
  const int64_t skip = is_in_fours ? bytes(2) - 4 * bytes(3) : 0;
  check(scale).require(std::abs(skip) < 1 << 20, "keep a row's scales within 1 MiB");
  field.scales = {scale.data, {bytes(0), bytes(1), bytes(-1)}, scale.dtype};
  field.scale_skip = skip;
  field.group_size = FastDiv::by(field.width / groups);
  if (field.width == kMLAMaxLatent && !is_in_fours && scale.item_bytes == 1 &&
      scale.dtype != kE4M3 && has_dense_rows(scale, std::min<int>(groups, 8)))
    field.adjacent_scales = groups;
}

inline RowField checked_field(const TensorView& data, const OptionalTensor& scale,
                              const char* scale_name) {
  check(data).dense_rows(16 / data.item_bytes);
  const int width = data.size(2) * values_per_element(data);
  RowField field{
      strided<2>(data), {}, FastDiv::by(width), width, int(data.size(2) * data.item_bytes)};
  if (!is_quantized(data)) return field;
  check(data).require(scale.has_value(), "come with ", scale_name, ", since it is ",
                      field.is_fp4() ? "fp4" : "fp8");
  if (scale->rank >= 3 || field.is_fp4()) return add_group_scales(field, data, *scale), field;
  check(*scale).one_element().dtype({DType::kF32});
  field.scales = {scale->data, {}, DType::kF32}, field.has_single_scale = true;
  return field;
}

inline RowSource checked_source(const SourceTensors& t, Dim outer, Dim inner, Dim latent_dim,
                                Dim rope_dim, DType dtype) {
  using enum DType;
  const bool is_fp4 = t.latent.dtype == kE2M1x2;
  check(t.latent)
      .shape({outer, inner, is_fp4 ? Dim("latent_dim/2", latent_dim / 2) : latent_dim})
      .dtype({dtype, kE4M3, kE4M3Fnuz, kE2M1x2});
  check(t.latent).require(is_quantized(t.latent) || !t.latent_scale, "be fp8 or fp4 if ",
                          t.latent_scale_name, " is given, got ", t.latent.dtype);
  check(t.latent).require(t.rope || rope_dim == 0, "come with a rope part of ", rope_dim);
  RowSource source{checked_field(t.latent, t.latent_scale, t.latent_scale_name), {}};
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
  check(*t.rope).dtype({dtype, kE4M3, kE4M3Fnuz});
  if (is_fp8(t.rope->dtype) && t.rope_scale) check(*t.rope_scale).one_element();
  source.rope = checked_field(*t.rope, t.rope_scale, t.rope_scale_name);
  return source;
}

struct QueryDims {
  Dim tokens, heads, latent, rope, value;
};

inline QueryDims checked_query_dims(const Call& call, const TensorView& q_nope,
                                    const OptionalTensor& q_pe, const TensorView& out,
                                    double sm_scale, bool value_includes_pe) {
  using enum DType;
  const auto [tokens, heads, elements] = check(q_nope).dims("tokens", "heads", "latent_dim");
  const Dim latent("latent_dim", elements * values_per_element(q_nope));
  check(q_nope)
      .dtype({kBF16, kF16, kE4M3, kE4M3Fnuz, kE2M1x2})
      .require(latent > 0 && latent <= kMLAMaxLatent && latent % 64 == 0,
               "have a width that is a multiple of 64, up to ", kMLAMaxLatent, ", got ",
               latent.size);
  check(out).dtype(k16Bit);
  if (!is_quantized(q_nope)) check(out).dtype_of(q_nope);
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

inline float checked_soft_cap(const Call& call, double cap) {
  return cap == 0 ? 0 : positive(call, "logits_soft_cap", cap);
}

inline ScheduleShape mla_shape(const Call& call, const Requests& requests, const MLATile& tile) {
  ScheduleShape shape = schedule_shape(requests, tile.rows, tile.keys,
                                       call.stream().compute_units * tile.blocks_per_unit);
  shape.has_cheap_splits = tile.has_cheap_splits;
  return shape;
}

// A call's schedules, and where each puts its results. All scratch is one allocation.
struct Launches {
  Plans plans;
  AttentionOutput outputs[2];

  static Launches of(const Call& call, const OptionalTensor& plan, const AttentionOutput& output,
                     auto planning) {
    Launches all;
    if (plan) all.plans = BumpAllocator::lay_out(call, plan, planning);
    return BumpAllocator::lay_out(call, {}, [&](BumpAllocator& memory) {
      if (!plan) all.plans = planning(memory);
      for (int i = 0; i < all.plans.count; ++i)
        all.outputs[i] = with_partials(memory, output, all.plans.each[i]);
      return all;
    });
  }
};

// Scales for groups of columns are part of a cache, where unused ones may hold anything.
inline ScaleTensors single_scales(const Call& call,
                                  std::initializer_list<const OptionalTensor*> tensors) {
  return scale_tensors(call, tensors, 2);
}

// A scale can be deferred if it is common to all that a product sums.
template <int kCaches>
void defer_single_scales(MLACore<kCaches>& p, bool has_extra_cache) {
  const bool spares_cache = has_extra_cache || p.output.width > p.sources[0].latent.width;
  for (int source = p.kQueries; source <= (spares_cache ? p.kQueries : p.kCache); ++source) {
    for (RowField* field : {&p.sources[source].latent, &p.sources[source].rope}) {
      if (!field->has_single_scale) continue;
      field->scale_mask = 0xFF800000, p.defers_scales = true;
    }
  }
}

// The tile, the soft cap and the element formats.
template <int kCaches>
Features mla_features(const MLACore<kCaches>& p) {
  Features features = tile_feature(p.schedule.shape.tile_rows) | (p.soft_cap > 0 ? kSoftCap : 0);
  for (const auto& [latent, rope] : p.sources) {
    features |= latent.is_fp4() ? kE2M1Rows : format_feature(latent.data.dtype);
    if (rope.width) features |= format_feature(rope.data.dtype);
  }
  return features;
}

}  // namespace aiter_like
