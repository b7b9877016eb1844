#include "host/gating.h"
#include "host/groups.h"

namespace aiter_like {
namespace {

using enum DType;

// The leading axes as one.
TensorView as_rows(const TensorView& t) {
  TensorView rows = t;
  rows.rank = 2, rows.shape[0] = 1, rows.shape[1] = t.size(-1);
  rows.strides[0] = 0, rows.strides[1] = t.stride(-1);
  for (int axis = t.rank - 2; axis >= 0; --axis) {
    if (rows.shape[0] == 1) rows.strides[0] = t.strides[axis];
    check(t).require(
        t.shape[axis] == 1 || !t.numel() || t.strides[axis] == rows.strides[0] * rows.shape[0],
        "have its rows equally far apart, but axis ", axis, " has a stride of ", t.strides[axis]);
    rows.shape[0] *= t.shape[axis];
  }
  return rows;
}

// `t` has the input's shape, but for the last axis.
TensorView checked_rows(const TensorView& t, TensorView input, int64_t width) {
  input.shape[input.rank - 1] = width;
  check(t).shape_of(input).writable();
  return as_rows(t);
}

AL_OP(gated_activation, const TensorView& input, const TensorView& out,
      const OptionalTensor& scales, std::string_view activation, std::optional<double> alpha,
      std::optional<double> limit, bool interleaved, int64_t group_size, bool power_of_two) {
  check(input).require(input.rank > 0, "have at least one axis");
  check(input).dtype(k16Bit).require(input.size(-1) % (2 * kActivationRun) == 0,
                                     "have a multiple of 16 columns, got ", input.size(-1));
  check(input).dense_rows(kActivationRun);
  const TensorView rows = as_rows(input);
  const int64_t width = input.size(-1) / 2;
  scales ? check(out).dtype({kE4M3, kE4M3Fnuz}) : check(out).dtype_of(input);
  OutputRows to{strided<1>(checked_rows(out, input, width))};
  check(out).dense_rows(kActivationRun);
  if (scales) {
    to.log2_group_size = log2_group_size(call, "group_size", group_size, width);
    check(*scales).dtype({kF32, kE8M0, kU8});
    to.scales = strided<2>(checked_rows(*scales, input, width / group_size));
    to.rule = group_scale_rule(out.dtype, power_of_two || scales->dtype != kF32);
  }
  const Gating gating = checked_gating(call, activation, alpha, limit, interleaved);
  if (call.count("elements of out / 8", out.numel() / kActivationRun) == 0) return;
  launch(ActivationParams{strided<1>(rows), to, gating, int(rows.size(0)),
                          FastDiv::by(width / kActivationRun)},
         call.stream());
}

}  // namespace
}  // namespace aiter_like
