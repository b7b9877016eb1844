// Either format of e4m3 as fp16 operands, exactly, for a GPU whose matrix cores do not take it.
#pragma once

#include "kernels/common/fp8.h"

namespace aiter_like {

// Four values moved into the fields of fp16 with no change of bias, which divides them by
// `e4m3_as_fp16_factor`. NaN stays NaN.
AL_DEVICE Packed<fp16, 4> e4m3_as_fp16(uint32_t w, bool is_fnuz) {
  const auto pair = [=](uint32_t odd_bytes) {
    const uint32_t signs = odd_bytes & 0x80008000, rest = odd_bytes >> 1 & 0x3F803F80;
    const uint32_t is_nan =
        is_fnuz ? (0x40004000 - rest) & signs >> 1 : (rest + 0x00800080) & 0x40004000;
    return signs | rest | (is_nan >> 9) * 0x3F0;
  };
  return {pair((w << 8 & 0xFF00) | (w << 16 & 0xFF000000)),
          pair((w >> 8 & 0xFF00) | (w & 0xFF000000))};
}

AL_DEVICE float e4m3_as_fp16_factor(DType dtype) {
  return power_of_two(15 - fp8_format(dtype).bias);
}

}  // namespace aiter_like
