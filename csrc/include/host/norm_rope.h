// Builds the parts for kernels/rope/norm_rope.h.
#pragma once

#include "host/parts.h"
#include "params/norm_rope.h"

namespace aiter_like {

// Of M-RoPE: the pairs that turn by time, height and width. All are 0 without it.
struct Sections {
  int64_t time, height, width;
  bool interleave;
};

class NormRopeParts {
 public:
  using Part = NormRopeParams::Part;
  static constexpr int kChunk = 8;  // elements per access, which rows must be aligned to

  NormRopeParts(const Call& call, DType dtype, Dim tokens, const TensorView& positions,
                const TensorView& cos_sin_cache, bool is_neox, Sections sections, double eps)
      : call_(call), dtype_(dtype), tokens_(tokens) {
    const auto [_, dim] = check(cos_sin_cache).dims("max_positions", "rotary_dim");
    check(cos_sin_cache)
        .dense_rows()
        .require(dim > 0 && dim % (2 * kChunk) == 0,
                 "have a width that is a positive multiple of 16, got ", dim.size);
    const auto [time, height, width, interleave] = sections;
    const bool has_sections = time || height || width;
    call.require(!has_sections ||
                     (std::min({time, height, width}) >= 0 &&
                      std::max({time, height, width}) <= dim && time + height + width == dim / 2),
                 "mrope_section must add up to rotary_dim/2=", dim / 2, ", got (", time, ", ",
                 height, ", ", width, ")");
    p_.axes = has_sections && positions.rank == 2 ? p_.kAxes : 1;
    p_.axes == 1 ? check(positions).shape({tokens}) : check(positions).shape({p_.kAxes, tokens});
    check(positions).dtype(kIndexTypes);
    p_.positions = strided<2>(p_.axes == 1 ? positions.unsqueeze(0) : positions);
    p_.sections[0] = time, p_.sections[1] = height, p_.sections[2] = width;
    p_.sections_interleave = interleave;
    p_.rope = rotary_tables(call, positions, columns(cos_sin_cache, 0, dim / 2),
                            columns(cos_sin_cache, dim / 2, dim / 2), dtype, dim, kChunk, is_neox);
    p_.tokens = call.count("tokens", tokens);
    p_.eps = not_negative(call, "eps", eps);
  }

  // `input` is [tokens, heads, width]. With a weight, it is normalised.
  Part& add(const TensorView& input, const OptionalTensor& out, const OptionalTensor& weight,
            bool rotates) {
    check(input).shape({tokens_, any("heads"), any("width")}).dtype({dtype_});
    const int64_t heads = input.size(1), width = input.size(2),
                  least = rotates ? p_.rope.dim : kChunk;
    check(input)
        .require(width % kChunk == 0 && width >= least && width <= kMaxNormRopeWidth,
                 "have a width that is a multiple of 8 from ", least, " to ", kMaxNormRopeWidth,
                 ", got ", width)
        .dense_rows(kChunk);
    if (out) check(*out).shape_of(input).dtype({dtype_}).dense_rows(kChunk).writable();
    if (weight)
      check(*weight).shape({Dim("width", width)}).dtype({dtype_, DType::kF32}).dense_rows(kChunk);
    call_.count("tokens * heads * width / 8", tokens_ * heads * width / kChunk);
    return p_.parts[count_++] = {.input = strided<2>(input),
                                 .out = strided<2>(out),
                                 .weight = weight ? weight->data : nullptr,
                                 .weight_dtype = weight ? weight->dtype : dtype_,
                                 .has_norm = weight.has_value(),
                                 .rotates = rotates,
                                 .scale_heads = FastDiv::by(1),
                                 .heads = int(heads),
                                 .width = int(width)};
  }

  // `to` is [pages, page_size, heads, width] or [tokens, heads, width], with its shape checked.
  static void store(Part& part, const TensorView& to, const StaticScale& scale) {
    check(to).dense_rows(kChunk).writable();
    part.is_paged = to.rank == 4;
    part.stored = strided<3>(part.is_paged ? to : to.unsqueeze(1));
    part.scale = scale;
  }

  void set_slots(const TensorView& slots, const TensorView& cache) {
    p_.paged = paged_slots(call_, slots, cache);
    p_.slots = std::min(slots.size(0), tokens_.size);
  }

  void launch() const { aiter_like::launch(p_, call_.stream()); }

 private:
  const Call& call_;
  DType dtype_;
  Dim tokens_;
  NormRopeParams p_{};
  int count_ = 0;
};

}  // namespace aiter_like
