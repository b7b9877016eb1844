// RoPE, with angles from tables or computed from positions.
#pragma once

#include "params/parts.h"

namespace aiter_like {

struct TableRopeParams : PartsParams {
  Indices positions;  // [tokens]
  RotaryTables rope;
};

// Pair i has the frequency f = theta^(-i / pairs) / 2 pi, in turns per position. It is multiplied
// by a blend of `slowdown` and 1, in which 1 has the share clamp(f * ramp_slope + ramp_start, 0,
// 1).
struct Frequencies {
  double log2_ratio, ratio;  // between neighbouring pairs
  double slowdown, ramp_slope, ramp_start;
};

struct ComputedRopeParams : PartsParams {
  Indices positions;  // [tokens], or with `indptr` each request's first position
  Indices indptr;     // [batch + 1], optional
  int batch;
  Bound rows;  // what `indptr` points into
  Frequencies frequencies;
};

void launch(const TableRopeParams& params, const Stream& stream);
void launch(const ComputedRopeParams& params, const Stream& stream);

}  // namespace aiter_like
