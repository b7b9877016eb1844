// Quantised values times their scale, rounded to bf16 in few instructions. Vector instructions
// limit fp8 MLA, and this is the largest share of them. cuda/platform/dequantize.h is its twin.
#pragma once

#include <conversions.h>

#include "kernels/common/fp4.h"

namespace aiter_like {

constexpr bool kRoundsInHardware = AL_ARCH != 942;

// For values that bf16 holds exactly.
AL_DEVICE uint32_t truncate_pair(Floats<2> x) {
  return upper_halves(bit_cast<uint32_t>(x[0]), bit_cast<uint32_t>(x[1]));
}

// gfx942 has no instruction that rounds to bf16. But 65535 x rounds away just the 16 bits that bf16
// lacks, ties to even, so 65536 x less that is the result. A zero loses its sign.
AL_DEVICE uint32_t round_moderate_pair(Floats<2> x) {
  if constexpr (kRoundsInHardware) return pack_pair(bf16{}, x[0], x[1]);
  return truncate_pair(amdgcn::fma_pair(x, 65536, amdgcn::multiply_pair(x, -65535)));
}

template <bool kUpperHalf>
AL_DEVICE Floats<2> scaled_pair(uint32_t values, float scale) {
  const auto pair = __builtin_amdgcn_cvt_pk_f32_fp8(values, kUpperHalf);
  return amdgcn::multiply_pair({pair[0], pair[1]}, scale);
}

// A power of two leaves nothing to round.
template <bool kUpperHalf>
AL_DEVICE uint32_t shifted_pair(uint32_t values, float power) {
#if AL_ARCH == 950
  return amdgcn::e4m3_pair_to_bf16<kUpperHalf>(values, power);
#else
  return truncate_pair(scaled_pair<kUpperHalf>(values, power));
#endif
}

// Between 2^-100 and 2^100, no step overflows or gives a subnormal.
AL_DEVICE bool is_moderate(uint32_t scale_bits) {
  return scale_bits - ((127 - 100) << 23) <= 200 << 23;
}

AL_DEVICE bool has_mantissa(uint32_t scale_bits) { return scale_bits << 9 != 0; }

// For the hardware's own format. The scale must be moderate, unless the hardware does the
// rounding.
template <bool kIsPowerOfTwo>
AL_DEVICE Packed<bf16, 16> dequantize_quickly(const Packed<fp8, 16>& values, float scale) {
  const auto pair = [&]<bool kUpperHalf>(int w, std::bool_constant<kUpperHalf>) {
    if constexpr (kIsPowerOfTwo) return shifted_pair<kUpperHalf>(values.word[w], scale);
    return round_moderate_pair(scaled_pair<kUpperHalf>(values.word[w], scale));
  };
  Packed<bf16, 16> run;
  AL_UNROLL
  for (int w = 0; w < 4; ++w) {
    run.word[2 * w] = pair(w, std::false_type{});
    run.word[2 * w + 1] = pair(w, std::true_type{});
  }
  return run;
}

// Calls `use` with a function of the values and their scale. The whole wave takes the same one,
// since a branch that lanes take apart would cost the instructions of both sides.
template <class X, int kCount>
AL_DEVICE void with_dequantizer(const Floats<kCount>& scales, DType dtype, auto use) {
  if constexpr (std::is_same_v<X, bf16>) {
    const auto all_bits = bit_cast<Array<uint32_t, kCount>>(scales);
    const auto are_moderate = [&] {
      uint32_t least = UINT32_MAX, most = 0;
      for (const uint32_t bits : all_bits.item) least = min(least, bits), most = max(most, bits);
      return (ballot(is_moderate(least)) & ballot(is_moderate(most))) == kAllLanes;
    };
    uint32_t any = 0;
    for (const uint32_t bits : all_bits.item) any |= bits;
    const bool are_powers = !ballot(has_mantissa(any));
    if (dtype == kNativeE4M3 && ((kRoundsInHardware && !are_powers) || are_moderate()))
      return are_powers ? use(dequantize_quickly<true>) : use(dequantize_quickly<false>);
  }
  use([&](const Packed<fp8, 16>& values, float scale) {
    return narrow<X>(from_e4m3(values, dtype) * scale);
  });
}

// The scale is e8m0 or e4m3, so a product has at most six bits.
template <class X>
AL_DEVICE Packed<X, 8> scaled_e2m1(uint32_t codes, float scale, bool is_e8m0) {
  if (kHasNativeE2M1 && is_e8m0) {
    return {amdgcn::e2m1_pair_to<X, 0>(codes, scale), amdgcn::e2m1_pair_to<X, 1>(codes, scale),
            amdgcn::e2m1_pair_to<X, 2>(codes, scale), amdgcn::e2m1_pair_to<X, 3>(codes, scale)};
  }
  const Floats<8> values = from_e2m1(codes) * scale;
  if constexpr (kRoundsInHardware || std::is_same_v<X, fp16>) return narrow<X>(values);
  Packed<X, 8> run;
  AL_UNROLL
  for (int i = 0; i < 4; ++i) run.word[i] = truncate_pair({values[2 * i], values[2 * i + 1]});
  return run;
}

}  // namespace aiter_like
