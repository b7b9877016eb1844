// fp8 values in the format that a tensor's dtype names, whatever the GPU's own format is.
#pragma once

#include "kernels/common/packed.h"

namespace aiter_like {

struct Fp8Format {
  int mantissa_bits, bias;
  float max;
  bool is_fnuz;  // no negative zero: 0x80 is the one NaN
};

AL_DEVICE constexpr Fp8Format fp8_format(DType dtype) {
  const bool is_fnuz = dtype == DType::kE4M3Fnuz || dtype == DType::kE5M2Fnuz;
  const bool is_e5m2 = dtype >= DType::kE5M2;
  return {is_e5m2 ? 2 : 3, (is_e5m2 ? 15 : 7) + is_fnuz,
          is_e5m2 ? 57344.f : (is_fnuz ? 240.f : 448.f), is_fnuz};
}

AL_DEVICE float power_of_two(int exponent) { return bit_cast<float>((exponent + 127) << 23); }

// For formats that the GPU cannot convert. Adding a large enough power of two makes the adder do
// the rounding; scaling then lines the exponent fields up, subnormals included.
AL_DEVICE uint32_t encode_fp8(float value, Fp8Format format) {
  const int dropped = 23 - format.mantissa_bits;
  const float magnitude = fminf(fabsf(value), format.max);
  const uint32_t binade =
      bit_cast<uint32_t>(fmaxf(magnitude, power_of_two(1 - format.bias))) & 0x7F800000;
  const float rounder = bit_cast<float>(binade + (dropped << 23));
  const float rounded = (magnitude + rounder) - rounder;
  const uint32_t code = bit_cast<uint32_t>(rounded * power_of_two(format.bias - 127)) >> dropped;
  if (value != value) return format.is_fnuz ? 0x80 : 0x7F;
  return format.is_fnuz && code == 0 ? 0 : code | (bit_cast<uint32_t>(value) >> 24 & 0x80);
}

AL_DEVICE float decode_e4m3(uint32_t code, Fp8Format format) {
  const bool is_nan = format.is_fnuz ? code == 0x80 : (code & 0x7F) == 0x7F;
  const float tiny = bit_cast<float>((code & 0x80) << 24 | (code & 0x7F) << 20);
  return is_nan ? __builtin_nanf("") : tiny * power_of_two(127 - format.bias);
}

// Rounds to nearest even and saturates. NaN stays NaN. kFavorsE5M2 spends code on a path for the
// GPU's e5m2 instruction, which gives the same bytes.
template <bool kFavorsE5M2 = false, int kCount>
AL_DEVICE Packed<fp8, kCount> to_fp8(const Floats<kCount>& x, DType dtype) {
  Packed<fp8, kCount> quantized{};
  if (dtype == kNativeE4M3) [[likely]] {
    AL_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      quantized.word[i / 4] = pack_native_e4m3({x[i], x[i + 1], x[i + 2], x[i + 3]});
    }
  } else if (kFavorsE5M2 && kPacksE5M2 && dtype == DType::kE5M2) {
    AL_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      quantized.word[i / 4] = pack_native_e5m2({x[i], x[i + 1], x[i + 2], x[i + 3]});
    }
  } else {
    // A real loop, which shifts the registers along, keeps this path small beside the native one.
    Floats<kCount> rest = x;
    AL_NO_UNROLL
    for (int done = 0; done < kCount; done += 4) {
      uint32_t word = 0;
      AL_UNROLL
      for (int i = 0; i < 4; ++i) word |= encode_fp8(rest[i], fp8_format(dtype)) << i * 8;
      AL_UNROLL
      for (int i = 4; i < kCount; ++i) rest[i - 4] = rest[i];
      AL_UNROLL
      for (int i = 1; i < kCount / 4; ++i) quantized.word[i - 1] = quantized.word[i];
      quantized.word[kCount / 4 - 1] = word;
    }
  }
  return quantized;
}

template <int kCount>
AL_DEVICE Floats<kCount> from_e4m3(const Packed<fp8, kCount>& quantized, DType dtype) {
  Floats<kCount> x;
  if (dtype == kNativeE4M3) [[likely]] {
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = unpack_native_e4m3(quantized.word[i / 4])[i % 4];
  } else {
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      x[i] = decode_e4m3(quantized.word[i / 4] >> i % 4 * 8 & 0xFF, fp8_format(dtype));
    }
  }
  return x;
}

// For matrix cores that do not take the format: four values moved into the fields of fp16 with no
// change of bias, which divides them exactly by `e4m3_as_fp16_factor`. NaN stays NaN.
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

// A scale that is a power of two, 2^(byte - 127).
struct E8M0 {
  uint32_t byte;

  // The least one that brings `amax` within the range of `dtype`, an e4m3 format. It works on
  // the bits, since fp32's log2 is wrong just above a power of two.
  static AL_DEVICE E8M0 covering(float amax, DType dtype, float least_amax = 1e-8f) {
    const float reciprocal_max = dtype == DType::kE4M3 ? 1.f / fp8_format(DType::kE4M3).max
                                                       : 1.f / fp8_format(DType::kE4M3Fnuz).max;
    const float ratio = fminf(fmaxf(amax, least_amax), __FLT_MAX__) * reciprocal_max;
    return {(bit_cast<uint32_t>(ratio) + 0x7FFFFF) >> 23};
  }

  AL_DEVICE float reciprocal() const { return bit_cast<float>((254 - byte) << 23); }

  // Byte 0 is subnormal, and 255 is NaN.
  AL_DEVICE float value() const {
    return bit_cast<float>(max(byte << 23, 1u << 22) | (byte + 1) >> 8);
  }
};

// A group's scale, from the bits of fp32 or an e8m0 byte, with no branch.
AL_DEVICE float scale_value(DType dtype, uint32_t bits) {
  const float power = E8M0{bits}.value();
  return dtype == DType::kF32 ? bit_cast<float>(bits) : power;
}

}  // namespace aiter_like
