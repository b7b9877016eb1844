// How the portable indexer makes matrix operands of queries and keys: widened, or as they are.
//
// A few lanes share a key, and take turns at its runs of 16 bytes. In shared memory, a head is
// cut into pieces of 32 bytes that the same lanes take in turn.
#pragma once

#include "kernels/attention/indexer/inputs.h"
#include "kernels/common/fp4.h"
#include "kernels/common/fp8.h"
#include "kernels/common/reduce.h"
#include "matrix.h"

namespace aiter_like {

using QuantizedRun = Packed<fp8, kQuantizedRun>;

// 16 lanes take a head, 8 columns each.
constexpr int kHeadLanes = kIndexerDim / 8;

struct Mxfp4Keys;

template <class Kind>
struct IndexerOperands;

// Where a column of a head lies, so that a lane's pieces match its runs.
template <int kSharers>
AL_DEVICE int column_in_pieces(int column, int run_values, int piece_values) {
  const int run = column / run_values / kSharers, sharer = column / run_values % kSharers;
  const int in_lane = run * run_values + column % run_values;
  return (in_lane / piece_values * kSharers + sharer) * piece_values + in_lane % piece_values;
}

// For queries in the cache's format, if the matrix instructions take that.
template <>
struct IndexerOperands<fp8> {
  using Element = fp8;
  static constexpr int kRunValues = kQuantizedRun;

  static bool suit(const IndexerParams& p) {
    return p.q.dtype == kNativeE4M3 && p.quantized.dtype == kNativeE4M3;
  }

  static AL_DEVICE Packed<fp8, 8> load_query(const char* head, int column, DType) {
    return load<8>(reinterpret_cast<const fp8*>(head) + column);
  }

  template <class Matrix, class Quantized>
  static AL_DEVICE Quantized keys(const Quantized& quantized, uint32_t, DType) {
    return quantized;
  }

  static AL_DEVICE float key_scale(uint32_t bits, DType) { return bit_cast<float>(bits); }
};

// Exact for any queries and either format of fp8 values.
template <>
struct IndexerOperands<fp16> {
  using Element = fp16;
  static constexpr int kRunValues = kQuantizedRun;

  // The bits as they are, until `scale_query`.
  static AL_DEVICE Packed<fp16, 8> load_query(const char* head, int column, DType dtype) {
    if (!is_fp8(dtype)) return load<8>(reinterpret_cast<const fp16*>(head) + column);
    const auto quantized = IndexerOperands<fp8>::load_query(head, column, dtype);
    return {quantized.word[0], quantized.word[1]};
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

  template <class Matrix, class Quantized>
  static AL_DEVICE auto keys(const Quantized& quantized, uint32_t, DType dtype) {
    if (dtype == kNativeE4M3)
      return converted(quantized, [](uint32_t w) { return native_e4m3_to_fp16(w); });
    const bool is_fnuz =
        kNativeE4M3 == DType::kOther ? dtype == DType::kE4M3Fnuz : kNativeE4M3 == DType::kE4M3;
    return converted(quantized, [=](uint32_t w) { return e4m3_as_fp16(w, is_fnuz); });
  }

  static AL_DEVICE float key_scale(uint32_t bits, DType dtype) {
    return bit_cast<float>(bits) * (dtype == kNativeE4M3 ? 1 : e4m3_as_fp16_factor(dtype));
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
};

// A run is a group. Its scale becomes an exponent of fp16, relative to the key's largest. So a
// group counts as zeros if its scale is under 2^-26 of that, and all others are exact.
template <>
struct IndexerOperands<Mxfp4Keys> : IndexerOperands<fp16> {
  static constexpr int kRunValues = 2 * kQuantizedRun, kMostShift = 13;

  template <class Matrix, int kRuns>
  static AL_DEVICE auto keys(const Array<Array<QuantizedRun, kRuns>, Matrix::kSharers>& quantized,
                             uint32_t own_scales, DType) {
    Array<Array<Packed<fp16, 8>, 4 * kRuns>, Matrix::kSharers> values;
    const uint32_t own_gaps = Mxfp4KeyScales(own_scales).gaps;
    AL_UNROLL
    for (int i = 0; i < Matrix::kSharers; ++i) {
      const uint32_t gaps = shuffle(own_gaps, Matrix::lane_of_sharer(i)) >> Matrix::sharer() * 8;
      AL_UNROLL
      for (int w = 0; w < 4 * kRuns; ++w) {
        const int gap = gaps >> w / 4 * Matrix::kSharers * 8 & 0xFF;
        values[i][w] =
            widen_e2m1_shifted(gap > 2 * kMostShift ? 0 : quantized[i][w / 4].word[w % 4],
                               max(kMostShift - gap, -kMostShift));
      }
    }
    return values;
  }

  static AL_DEVICE float key_scale(uint32_t scales, DType) {
    return Mxfp4KeyScales(scales).largest.value() * power_of_two(-kMostShift);
  }
};

}  // namespace aiter_like
