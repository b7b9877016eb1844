// What kernels/common/fp4.h needs of AMD's GPUs. cuda/platform/e2m1.h is its twin.
#pragma once

#include <conversions.h>

#include "kernels/common/packed.h"

namespace aiter_like {

constexpr bool kHasNativeE2M1 = AL_ARCH == 950;

// x / power, of which only the exponent is read.
AL_DEVICE uint32_t pack_native_e2m1(const Floats<8>& x, float power) {
  uint32_t codes = amdgcn::insert_e2m1_pair<0>(0, x[0], x[1], power);
  codes = amdgcn::insert_e2m1_pair<1>(codes, x[2], x[3], power);
  codes = amdgcn::insert_e2m1_pair<2>(codes, x[4], x[5], power);
  return amdgcn::insert_e2m1_pair<3>(codes, x[6], x[7], power);
}

// The values times `power`.
template <class X>
AL_DEVICE Packed<X, 8> unpack_native_e2m1(uint32_t codes, float power) {
  return {amdgcn::e2m1_pair_to<X, 0>(codes, power), amdgcn::e2m1_pair_to<X, 1>(codes, power),
          amdgcn::e2m1_pair_to<X, 2>(codes, power), amdgcn::e2m1_pair_to<X, 3>(codes, power)};
}

// As a new lowest bit.
AL_DEVICE uint32_t append_sign(uint32_t bits, float x) {
  return bits << 1 | bit_cast<uint32_t>(x) >> 31;
}

// Of two magnitudes.
AL_DEVICE float larger_or_nan(float a, float b) {
  return bit_cast<float>(max(bit_cast<uint32_t>(a), bit_cast<uint32_t>(b)));
}

// A byte from each word in turn, from their low (0) or high (1) halves.
AL_DEVICE uint32_t interleave_bytes(uint32_t even, uint32_t odd, int half) {
  return permute_bytes(odd, even, half ? 0x07030602 : 0x05010400);
}

// The bytes of `table` that the low three bits of each nibble name, in one half of `nibbles`.
AL_DEVICE uint32_t look_up_bytes(uint64_t table, uint32_t nibbles, int half) {
  const uint32_t selectors = interleave_bytes(nibbles, nibbles >> 4, half) & 0x07070707;
  return permute_bytes(table >> 32, table, selectors);
}

}  // namespace aiter_like
