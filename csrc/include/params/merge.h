// Merging attention results that each cover a part of the keys.
#pragma once

#include "params/schedule.h"

namespace aiter_like {

struct MergeParams {
  Strided<2> first_out, first_lse;  // [tokens, heads, width] and [tokens, heads]
  Strided<3> other_out, other_lse;  // the same, behind an axis of `others`
  Strided<2> out, lse;
  Sinks sinks;  // optional
  FastDiv heads;
  int rows;  // tokens * heads
  int others, width;
};

void launch(const MergeParams& params, const Stream& stream);

}  // namespace aiter_like
