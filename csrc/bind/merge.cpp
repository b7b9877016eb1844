#include "params/merge.h"

#include "host/schedule.h"

namespace aiter_like {
namespace {

using enum DType;

constexpr int kRun = 8;

void check_result(const Call&, const TensorView& out, const TensorView& lse,
                  const OptionalTensor& sinks) {
  const auto [tokens, heads, width] = check(out).dims("tokens", "heads", "width");
  check(out)
      .dtype({kBF16, kF16, kF32})
      .require(width > 0 && width % kRun == 0, "have a width that is a multiple of ", kRun,
               ", got ", width.size)
      .dense_rows(16 / out.item_bytes);
  check(lse).shape({tokens, heads}).dtype({kF32});
  checked_sinks(sinks, heads);
}
AL_EXPORT(check_result);

// Merges `out_a` with `out_b`, which is either one more result or a stack of them.
void merge_attention(const Call& call, const TensorView& out_a, const TensorView& lse_a,
                     const TensorView& out_b, const TensorView& lse_b, const OptionalTensor& sinks,
                     const TensorView& out, const TensorView& lse, bool is_stack) {
  check_result(call, out_a, lse_a, sinks);
  const auto [tokens, heads, width] = check(out_a).dims("tokens", "heads", "width");
  const int alignment = 16 / out_a.item_bytes;
  if (is_stack) {
    check(out_b).shape({any("parts"), tokens, heads, width});
    check(lse_b).shape({Dim("parts", out_b.size(0)), tokens, heads});
  } else {
    check(out_b).shape({tokens, heads, width});
    check(lse_b).shape({tokens, heads});
  }
  check(out_b).dtype_of(out_a).dense_rows(alignment);
  check(lse_b).dtype({kF32});
  check(out).shape({tokens, heads, width}).dtype_of(out_a).dense_rows(alignment).writable();
  check(lse).shape({tokens, heads}).dtype({kF32}).writable();

  launch(
      MergeParams{
          .first_out = strided<2>(out_a),
          .first_lse = strided<2>(lse_a),
          .other_out = strided<3>(is_stack ? out_b : out_b.unsqueeze(0)),
          .other_lse = strided<3>(is_stack ? lse_b : lse_b.unsqueeze(0)),
          .out = strided<2>(out),
          .lse = strided<2>(lse),
          .sinks = checked_sinks(sinks, heads),
          .heads = FastDiv::by(heads),
          .rows = call.count("tokens * heads", tokens * heads),
          .others = is_stack ? call.count("parts", out_b.size(0)) : 1,
          .width = call.count("width", width),
      },
      call.stream());
}
AL_EXPORT(merge_attention);

}  // namespace
}  // namespace aiter_like
