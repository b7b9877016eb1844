// RMSNorm and LayerNorm, with an optional residual add before and quantisation after.
#pragma once

#include "params/scaling.h"

namespace aiter_like {

constexpr int kMaxNormWidth = 65536;

struct NormParams {
  Strided<2> input, out;              // [tokens, heads, width]; out may be fp8 or int8
  Strided<2> residual, residual_out;  // both or neither
  const void* weight;                 // [width]; without one, it is 0
  const void* bias;                   // [width]; with one, the mean is subtracted: LayerNorm
  DType weight_dtype;                 // of both: the input's or fp32, or for an fp32 input any
  bool is_aligned;                    // every row is made of whole, aligned chunks of 8
  FastDiv heads;
  int rows;  // tokens * heads
  int width;
  float eps;
  float weight_offset;  // added to the weight
  StaticScale scale;    // for a one-byte `out` without `scales`
  Strided<3> scales;    // [tokens, heads, groups], written
  ScaleRule rule;
  int group_size;  // 32, 64 or 128; 0 for one scale per row
};

void launch(const NormParams& params, const Stream& stream);

}  // namespace aiter_like
