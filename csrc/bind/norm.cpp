#include "params/norm.h"

#include "host/call.h"
#include "host/groups.h"
#include "host/numbers.h"

namespace aiter_like {
namespace {

using enum DType;

constexpr int kChunk = 8;  // elements per access on the fast path

// The parts that every norm has. The caller checks the dtype of `out`.
NormParams norm_params(const Call& call, const TensorView& input, const OptionalTensor& weight,
                       const TensorView& out, double eps) {
  if (input.rank != 3) check(input).shape({any("tokens"), any("width")});
  const Dim width("width", input.size(-1));
  check(input)
      .dtype({kBF16, kF16, kF32})
      .dense_rows()
      .require(width > 0 && width <= kMaxNormWidth, "be 1 to ", kMaxNormWidth, " wide, got ",
               width.size);
  if (weight) {
    check(*weight).shape({width}).dense_rows();
    input.dtype == kF32 ? check(*weight).dtype({kF32, kBF16, kF16})
                        : check(*weight).dtype({input.dtype, kF32});
  }
  check(out).shape_of(input).dense_rows().writable();
  const TensorView rows = with_head_axis(input);
  return {
      .input = strided<2>(rows),
      .out = strided<2>(with_head_axis(out)),
      .weight = weight ? weight->data : nullptr,
      .weight_dtype = weight ? weight->dtype : kF32,
      .is_aligned = width % kChunk == 0 && has_dense_rows(input, kChunk) &&
                    (!weight || has_dense_rows(*weight, kChunk)) && has_dense_rows(out, kChunk),
      .heads = FastDiv::by(rows.size(1)),
      .rows = call.count("tokens * heads", rows.size(0) * rows.size(1)),
      .width = int(width),
      .eps = not_negative(call, "eps", eps),
  };
}

NormParams rms_params(const Call& call, const TensorView& input, const OptionalTensor& weight,
                      const TensorView& out, double eps, bool is_gemma) {
  NormParams p = norm_params(call, input, weight, out, eps);
  p.weight_offset = is_gemma || !weight ? 1.f : -0.f;  // adding -0 changes no bit
  return p;
}

void add_residual(NormParams& p, const TensorView& input, const TensorView& residual,
                  const TensorView& residual_out) {
  for (const TensorView* tensor : {&residual, &residual_out}) {
    check(*tensor).shape_of(input).dtype_of(input).dense_rows();
    p.is_aligned &= has_dense_rows(*tensor, kChunk);
  }
  check(residual_out).writable();
  p.residual = strided<2>(with_head_axis(residual));
  p.residual_out = strided<2>(with_head_axis(residual_out));
}

void rmsnorm(const Call& call, const TensorView& input, const OptionalTensor& weight,
             const TensorView& out, double eps, bool is_gemma) {
  const NormParams p = rms_params(call, input, weight, out, eps, is_gemma);
  check(out).dtype_of(input);
  launch(p, call.stream());
}
AL_EXPORT(rmsnorm);

void fused_add_rmsnorm(const Call& call, const TensorView& input, const TensorView& residual,
                       const OptionalTensor& weight, double eps, bool is_gemma) {
  NormParams p = rms_params(call, input, weight, input, eps, is_gemma);
  add_residual(p, input, residual, residual);
  launch(p, call.stream());
}
AL_EXPORT(fused_add_rmsnorm);

void add_rmsnorm(const Call& call, const TensorView& input, const TensorView& residual_in,
                 const OptionalTensor& weight, const TensorView& out,
                 const TensorView& residual_out, double eps, bool is_gemma) {
  NormParams p = rms_params(call, input, weight, out, eps, is_gemma);
  check(out).dtype_of(input);
  add_residual(p, input, residual_in, residual_out);
  launch(p, call.stream());
}
AL_EXPORT(add_rmsnorm);

// The scale is `scale` if given, else `scale_value`.
void cast_to_fp8(const Call& call, NormParams& p, const TensorView& out,
                 const OptionalTensor& scale, double scale_value) {
  check(out).dtype({kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz});
  p.scale = divided_by(call, scale);
  if (!scale) p.scale.multiplier = 1 / positive(call, "scale", scale_value);
}

void rmsnorm_quant(const Call& call, const TensorView& input, const OptionalTensor& residual,
                   const OptionalTensor& weight, const TensorView& out, const OptionalTensor& scale,
                   double scale_value, double eps) {
  NormParams p = rms_params(call, input, weight, out, eps, false);
  cast_to_fp8(call, p, out, scale, scale_value);
  if (residual) add_residual(p, input, *residual, *residual);
  launch(p, call.stream());
}
AL_EXPORT(rmsnorm_quant);

// `scale` is written: [tokens, groups], or [tokens, 1] if group_size is 0.
void rmsnorm_dynamic_quant(const Call& call, const TensorView& input,
                           const OptionalTensor& residual_in, const OptionalTensor& weight,
                           const TensorView& out, const OptionalTensor& residual_out,
                           const TensorView& scale, double eps, int64_t group_size,
                           bool shuffle_scale, bool is_gemma) {
  const auto [tokens, width] = check(input).dims("tokens", "width");
  NormParams p = rms_params(call, input, weight, out, eps, is_gemma);
  check(out).dtype({kI8, kE4M3, kE4M3Fnuz});
  call.require(!residual_in == !residual_out, "residual_in and residual_out must come together");
  if (residual_in) add_residual(p, input, *residual_in, *residual_out);
  if (group_size) log2_group_size(call, "group_size, unless 0,", group_size, width);
  p.scales = strided<3>(written_scales(scale.rank == 1 ? scale.unsqueeze(1) : scale, tokens, width,
                                       group_size, shuffle_scale));
  p.rule = ScaleRule::for_dtype(out.dtype, 1e-10f, scale.dtype != kF32);
  p.group_size = int(group_size);
  launch(p, call.stream());
}
AL_EXPORT(rmsnorm_dynamic_quant);

NormParams layer_params(const Call& call, const TensorView& input, const TensorView& gemma,
                        const TensorView& beta, const TensorView& out, double eps) {
  NormParams p = norm_params(call, input, gemma, out, eps);
  check(beta).shape_of(gemma).dtype_of(gemma).dense_rows();
  p.bias = beta.data;
  p.is_aligned &= has_dense_rows(beta, kChunk);
  return p;
}

void layernorm(const Call& call, const TensorView& input, const TensorView& gemma,
               const TensorView& beta, const TensorView& out, double eps) {
  const NormParams p = layer_params(call, input, gemma, beta, out, eps);
  check(out).dtype_of(input);
  launch(p, call.stream());
}
AL_EXPORT(layernorm);

void layernorm_quant(const Call& call, const TensorView& input, const TensorView& gemma,
                     const TensorView& beta, const TensorView& out, const OptionalTensor& scale,
                     double scale_value, double eps) {
  NormParams p = layer_params(call, input, gemma, beta, out, eps);
  cast_to_fp8(call, p, out, scale, scale_value);
  launch(p, call.stream());
}
AL_EXPORT(layernorm_quant);

}  // namespace
}  // namespace aiter_like
