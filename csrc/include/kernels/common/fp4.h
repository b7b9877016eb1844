// e2m1 values, eight to a word with the first in the low bits, and the scales of their groups.
//
// The magnitudes of codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign. No code
// is infinite or NaN, so a group that holds such a value gets a scale of NaN, and codes of 0.
#pragma once

#include "e2m1.h"
#include "kernels/common/fp8.h"

namespace aiter_like {

constexpr uint64_t kE2M1InFp16 = 0x464442403E3C3800;  // the high byte of each magnitude

// For four of the codes, the byte that `table` has for the magnitude, with the sign in its top bit.
AL_DEVICE uint32_t signed_bytes(uint64_t table, uint32_t codes, int half) {
  return look_up_bytes(table, codes, half) |
         (interleave_bytes(codes << 4, codes, half) & 0x80808080);
}

// 16-bit numbers, from tables of the high and the low byte of each magnitude.
AL_DEVICE Packed<fp16, 8> look_up_e2m1(uint32_t codes, uint64_t high_bytes, uint64_t low_bytes) {
  Packed<fp16, 8> values;
  AL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const uint32_t high = signed_bytes(high_bytes, codes, half);
    const uint32_t low = low_bytes ? look_up_bytes(low_bytes, codes, half) : 0;
    values.word[2 * half] = interleave_bytes(low, high, 0);
    values.word[2 * half + 1] = interleave_bytes(low, high, 1);
  }
  return values;
}

// Exact. X is bf16 or fp16.
template <class X>
AL_DEVICE Packed<X, 8> widen_e2m1(uint32_t codes) {
  if constexpr (kHasNativeE2M1) {
    return unpack_native_e2m1<X>(codes, 1);
  } else if constexpr (std::is_same_v<X, bf16>) {
    return bit_cast<Packed<X, 8>>(look_up_e2m1(codes, 0x404040403F3F3F00, 0xC0804000C0800000));
  } else {
    return look_up_e2m1(codes, kE2M1InFp16, 0);
  }
}

// The same in fp16, times 2^exponent, which is from -13 to 13.
AL_DEVICE Packed<fp16, 8> widen_e2m1_shifted(uint32_t codes, int exponent) {
  if constexpr (kHasNativeE2M1) return unpack_native_e2m1<fp16>(codes, power_of_two(exponent));
  return look_up_e2m1(codes, kE2M1InFp16 + exponent * 0x0404040404040400, 0);
}

AL_DEVICE Floats<8> from_e2m1(uint32_t codes) { return widen(widen_e2m1<fp16>(codes)); }

// The codes nearest to (magnitudes - offset) / scale, with the signs of x. Ties go to even, and
// each quotient is below 7.
//
// The code of a magnitude m is the least of 2 m, m + 2 and m / 2 + 4. Adding 2^23 to each makes the
// adder round it, and leaves it in the low bits.
AL_DEVICE uint32_t to_e2m1(const Floats<8>& x, const Floats<8>& magnitudes, float offset,
                           E8M0 scale) {
  const float factor = scale.reciprocal();
  uint32_t codes = 0;
  AL_UNROLL
  for (int i = 7; i >= 0; --i) {
    const auto line = [&](float slope, float start) {
      return bit_cast<uint32_t>(
          fmaf(magnitudes[i], slope * factor, 0x1p23f + start - slope * offset));
    };
    const uint32_t code = min(min(line(2, 0), line(1, 2)), line(0.5f, 4));
    codes = append_sign(codes, x[i]) * 8 + code;
  }
  return codes - bit_cast<uint32_t>(0x1p23f) * 0x11111111;
}

// The bits of the largest magnitude, or of NaN if there is one. They order as integers.
template <int kCount>
AL_DEVICE uint32_t amax_bits(const Floats<kCount>& x) {
  float amax = fabsf(x[0]);
  AL_UNROLL
  for (int i = 1; i < kCount; ++i) amax = larger_or_nan(amax, fabsf(x[i]));
  return bit_cast<uint32_t>(amax);
}

// MXFP4's scale: the least power of two from 2^-126 that is at least amax / 6, or 1 for zeros.
struct Mxfp4Scale : E8M0 {
  AL_DEVICE explicit Mxfp4Scale(uint32_t amax)
      : E8M0{amax >= 0x7F800000 ? 255
             : amax             ? max((amax + 0x3FFFFF) >> 23, 3u) - 2
                                : 127} {}

  AL_DEVICE uint32_t quantize(const Floats<8>& x) const {
    Floats<8> magnitudes;
    AL_UNROLL
    for (int i = 0; i < 8; ++i) magnitudes[i] = fabsf(x[i]);
    const uint32_t codes = kHasNativeE2M1 ? pack_native_e2m1(x, bit_cast<float>(byte << 23))
                                          : to_e2m1(x, magnitudes, 0, *this);
    return byte == 255 ? 0 : codes;
  }
};

// NVFP4's scale: amax / 6 over the tensor's own scale, as an e4m3fn number that is not zero.
//
// 16-bit values often give a quotient that is exactly a tie, which a product with a reciprocal just
// misses. So each product is first rounded to a few bits less than fp32 has, and more than they
// have.
struct Nvfp4Scale {
  static constexpr uint32_t kNan = 0x7F;

  uint32_t byte;
  float reciprocal, largest_quotient;

  AL_DEVICE Nvfp4Scale(uint32_t amax, float tensor_scale, bool rounds_up) {
    const float product = bit_cast<float>(amax) * fast_reciprocal(6 * tensor_scale);
    const float quotient = bit_cast<float>((bit_cast<uint32_t>(product) + 16) & ~31u);
    const float exact = fminf(fmaxf(quotient, 0x1p-9f), 448);
    const float binade = bit_cast<float>(bit_cast<uint32_t>(fmaxf(exact, 0x1p-6f)) & 0x7F800000);
    float value = fmaf(binade, -0x1p20f, fmaf(binade, 0x1p20f, exact));
    if (rounds_up && value < exact) value += binade / 8;
    reciprocal = fast_reciprocal(value * tensor_scale);
    largest_quotient = bit_cast<float>(amax) * reciprocal;
    byte = largest_quotient < kInfinity ? bit_cast<uint32_t>(value * 0x1p-120f) >> 20 : kNan;
  }

  // Values exceed the codes only at the ends of e4m3's range, and must then be clipped first.
  template <int kCount>
  AL_DEVICE void clip(Floats<kCount>& x) const {
    if (largest_quotient <= 6.5f) [[likely]]
      return;
    const float limit = 6 * fast_reciprocal(reciprocal);
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = fminf(fmaxf(x[i], -limit), limit);
  }

  AL_DEVICE uint32_t quantize(const Floats<8>& x) const {
    constexpr float kRounder = 128;  // to multiples of 2^-16
    Floats<8> quotients;
    AL_UNROLL
    for (int i = 0; i < 8; ++i) quotients[i] = fmaf(fabsf(x[i]), reciprocal, kRounder);
    uint32_t codes;
    if constexpr (kHasNativeE2M1) {
      AL_UNROLL
      for (int i = 0; i < 8; ++i) quotients[i] = __builtin_copysignf(quotients[i] - kRounder, x[i]);
      codes = pack_native_e2m1(quotients, 1);
    } else {
      codes = to_e2m1(x, quotients, kRounder, {127});
    }
    return byte == kNan ? 0 : codes;
  }
};

// `scale_value`, which may also be an e4m3fn byte.
AL_DEVICE float group_scale(DType dtype, uint32_t bits) {
  if (dtype != DType::kE4M3) return scale_value(dtype, bits);
  return from_e4m3(Packed<fp8, 4>{bits}, DType::kE4M3)[0];
}

}  // namespace aiter_like
