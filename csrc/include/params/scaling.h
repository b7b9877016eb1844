// How values are brought into the range of a one-byte type.
#pragma once

#include "params/common.h"

namespace aiter_like {

// Positive and finite, and so is its reciprocal.
AL_HOST_DEVICE bool is_scale(float x) { return (x >= 0x1p-126f) & (x <= 0x1.fffffep127f); }

// A scale that the caller gives: values are divided by *divisor, or without one multiplied.
struct StaticScale {
  const float* divisor = nullptr;
  float multiplier = 1;
  int head_stride = 0;  // in floats, where each head has a divisor of its own
  Fault bad_divisor = {};

  // Apart from the next two, so that a kernel can request it early and use it late.
  AL_HOST_DEVICE float load(int head = 0) const {
    return divisor ? divisor[head * head_stride] : 1.f;
  }

  // Whether values may be written under it; if not, that is a fault.
  AL_HOST_DEVICE bool admits(float loaded) const {
    if (is_scale(loaded)) return true;
    bad_divisor.report();
    return false;
  }

  AL_HOST_DEVICE float factor(float loaded) const { return divisor ? 1.f / loaded : multiplier; }
};

// A scale that follows a group's largest magnitude: max(amax, least_amax) / the largest value.
struct ScaleRule {
  float least_amax, reciprocal_max;
  bool rounds_up;  // to a power of two, or if it is stored as e4m3 to such a number

  static ScaleRule for_dtype(DType quantized, float least_amax, bool rounds_up) {
    const float max = quantized == DType::kI8         ? 127
                      : quantized == DType::kE4M3     ? 448
                      : quantized == DType::kE4M3Fnuz ? 240
                                                      : 57344;
    return {least_amax, 1 / max, rounds_up};
  }
};

}  // namespace aiter_like
