// What kernels/common/fp4.h needs of NVIDIA's GPUs. hip/platform/e2m1.h is its twin.
#pragma once

#include <ptx/packed.h>

#include "kernels/common/packed.h"

namespace aiter_like {

constexpr bool kHasNativeE2M1 = false;

AL_DEVICE uint32_t pack_native_e2m1(const Floats<8>& x, float power) { __builtin_unreachable(); }
template <class X>
AL_DEVICE Packed<X, 8> unpack_native_e2m1(uint32_t codes, float power) {
  __builtin_unreachable();
}

// As a new lowest bit.
AL_DEVICE uint32_t append_sign(uint32_t bits, float x) {
  return ptx::funnel_shift_left(bit_cast<uint32_t>(x), bits);
}

// Of two magnitudes.
AL_DEVICE float larger_or_nan(float a, float b) { return ptx::max_or_nan(a, b); }

// A byte from each word in turn, from their low (0) or high (1) halves.
AL_DEVICE uint32_t interleave_bytes(uint32_t even, uint32_t odd, int half) {
  return ptx::permute(even, odd, half ? 0x7362 : 0x5140);
}

// The bytes of `table` that the low three bits of each nibble name, in one half of `nibbles`.
AL_DEVICE uint32_t look_up_bytes(uint64_t table, uint32_t nibbles, int half) {
  return ptx::permute(table, table >> 32, (nibbles & 0x77777777) >> half * 16);
}

}  // namespace aiter_like
