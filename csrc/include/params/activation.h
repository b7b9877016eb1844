#pragma once

#include "params/scaling.h"

namespace aiter_like {

// act(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
struct Gating {
  enum Kind { kSigmoid, kGeluTanh, kGelu } kind;  // the first is gate * sigmoid(alpha * gate)
  float alpha, limit, up_offset;
  bool is_interleaved;  // gate and up alternate, where otherwise each is half of a row
};

// Rows of 16-bit values, or of fp8 values with a scale for each group.
struct OutputRows {
  Strided<1> values;
  Strided<2> scales;
  int log2_group_size;
  ScaleRule rule;
};

constexpr int kActivationRun = 8;  // results that a thread holds side by side

struct ActivationParams {
  Strided<1> input;  // [rows, 2 width], 16-bit
  OutputRows out;    // [rows, width]
  Gating gating;
  int rows;
  FastDiv row_runs;
};

void launch(const ActivationParams& params, const Stream& stream);

}  // namespace aiter_like
