// How the portable indexer makes matrix operands of queries and keys: widened, or as they are.
//
// A few lanes share a key, and take turns at its runs of fp8 values. In shared memory, a head is
// cut into pieces of 32 bytes that the same lanes take in turn.
#pragma once

#include "kernels/attention/indexer/inputs.h"
#include "kernels/common/fp8.h"
#include "kernels/common/reduce.h"
#include "matrix.h"

namespace aiter_like {

using QuantizedRun = Packed<fp8, kQuantizedRun>;

// 16 lanes take a head, 8 columns each.
constexpr int kHeadLanes = kIndexerDim / 8;

template <class X>
struct IndexerOperands;

// For queries in the cache's format, if the matrix instructions take that.
template <>
struct IndexerOperands<fp8> {
  static bool suit(const IndexerParams& p) {
    return p.q.dtype == kNativeE4M3 && p.quantized.dtype == kNativeE4M3;
  }

  static AL_DEVICE Packed<fp8, 8> load_query(const char* head, int column, DType) {
    return load<8>(reinterpret_cast<const fp8*>(head) + column);
  }

  // A piece is two of a lane's runs.
  template <int kSharers>
  static AL_DEVICE int shared_column(int column) {
    const int run = column / kQuantizedRun / kSharers, sharer = column / kQuantizedRun % kSharers;
    return ((run / 2 * kSharers + sharer) * 2 + run % 2) * kQuantizedRun + column % kQuantizedRun;
  }

  template <class Quantized>
  static AL_DEVICE Quantized keys(const Quantized& quantized, DType) {
    return quantized;
  }

  static AL_DEVICE float key_factor(DType) { return 1; }
};

// Exact for any queries and either format of fp8 values.
template <>
struct IndexerOperands<fp16> {
  // The bits as they are, until `scale_query`.
  static AL_DEVICE Packed<fp16, 8> load_query(const char* head, int column, DType dtype) {
    if (!is_fp8(dtype)) return load<8>(reinterpret_cast<const fp16*>(head) + column);
    const auto quantized = IndexerOperands<fp8>::load_query(head, column, dtype);
    return {quantized.word[0], quantized.word[1]};
  }

  template <int kSharers>
  static AL_DEVICE int shared_column(int column) {
    return column;
  }

  // The head's largest value lands between 2^14 and 2^15, so fp16 holds a bf16 head exactly down to
  // 2^-31 of that. Returns what undoes the scaling.
  static AL_DEVICE float scale_query(fp16* mine, DType dtype) {
    const Packed<fp16, 8> bits = load<8>(mine);
    const Floats<8> values = is_fp8(dtype)
                                 ? from_e4m3(Packed<fp8, 8>{bits.word[0], bits.word[1]}, dtype)
                             : dtype == DType::kF16 ? widen(bits)
                                                    : widen(bit_cast<Packed<bf16, 8>>(bits));
    const uint32_t top = bit_cast<uint32_t>(subwarp_reduce<kHeadLanes>(max_abs(values), Max{}));
    const int shift = min(14 + 127 - int(top >> 23), 100);
    store(mine, narrow<fp16>(values * power_of_two(shift)));
    return power_of_two(-shift);
  }

  template <class Quantized>
  static AL_DEVICE auto keys(const Quantized& quantized, DType dtype) {
    if (dtype == kNativeE4M3)
      return converted(quantized, [](uint32_t w) { return native_e4m3_to_fp16(w); });
    const bool is_fnuz =
        kNativeE4M3 == DType::kOther ? dtype == DType::kE4M3Fnuz : kNativeE4M3 == DType::kE4M3;
    return converted(quantized, [=](uint32_t w) {
      return Packed<fp16, 4>{shifted_pair((w << 8 & 0xFF00) | (w << 16 & 0xFF000000), is_fnuz),
                             shifted_pair((w >> 8 & 0xFF00) | (w & 0xFF000000), is_fnuz)};
    });
  }

  static AL_DEVICE float key_factor(DType dtype) {
    return dtype == kNativeE4M3 ? 1 : power_of_two(15 - fp8_format(dtype).bias);
  }

 private:
  template <class Quantized, class Convert>
  static AL_DEVICE auto converted(const Quantized& quantized, Convert convert) {
    constexpr int kWords = sizeof quantized / 4;
    const auto words = bit_cast<Array<uint32_t, kWords>>(quantized);
    Array<Packed<fp16, 4>, kWords> values;
    AL_UNROLL
    for (int i = 0; i < kWords; ++i) values[i] = convert(words[i]);
    return values;
  }

  // For a format that the GPU cannot convert: two fp8 values, in bytes 1 and 3, moved into the
  // fields of fp16 with no change of bias. That divides them by `key_factor`.
  static AL_DEVICE uint32_t shifted_pair(uint32_t quantized, bool is_fnuz) {
    const uint32_t signs = quantized & 0x80008000, rest = quantized >> 1 & 0x3F803F80;
    const uint32_t is_nan =
        is_fnuz ? (0x40004000 - rest) & signs >> 1 : (rest + 0x00800080) & 0x40004000;
    return signs | rest | (is_nan >> 9) * 0x3F0;
  }
};

}  // namespace aiter_like
