// One lane's share of one field of a row, between memory and LDS, for ListedMLA.
//
// What is the same for every row is worked out once, and a whole wave dequantises in one way. A
// branch that lanes take apart would cost the instructions of both sides.
#pragma once

#include "dequantize.h"
#include "kernels/mla/rows.h"

namespace aiter_like {

template <class X, int kLanes, int kMaxWidth, bool kHasGroups>
class ListedField {
 public:
  AL_DEVICE explicit ListedField(const RowField& field) : field_(field) {
    AL_UNROLL
    for (int i = 0; i < kCodeLoads; ++i) {
      const int column = (i * kLanes + lane()) * kCodesPerLoad;
      scale_offsets_[i] = kHasGroups && has_load(i) ? scale_offset(field, column) : 0;
    }
  }

  AL_DEVICE void fetch(const char* row, const char* scales) {
    const X* const mine = reinterpret_cast<const X*>(row) + lane() * 8;
    for_loads([&](int i) { held_[i] = load<8>(mine + i * kLanes * 8); });
    if (has_codes_) has_exponents_ ? fetch_scales<uint8_t>(scales) : fetch_scales<uint32_t>(scales);
  }

  // Before `commit`, for a row that does not exist.
  AL_DEVICE void clear() {
    held_ = {};
    scale_bits_ = filled<kCodeLoads>(has_exponents_ ? 127 : bit_cast<uint32_t>(1.f));
  }

  // The whole wave calls this.
  AL_DEVICE void commit(X* row) {
    if (has_codes_) return commit_codes(row);
    for_loads([&](int i) { store(row + (i * kLanes + lane()) * 8, held_[i]); });
  }

 private:
  static constexpr int kLoads = ceil_div(kMaxWidth, kLanes * 8), kCodeLoads = ceil_div(kLoads, 2);
  using Codes = Packed<fp8, kCodesPerLoad>;

  static AL_DEVICE int lane() { return threadIdx.x % kLanes; }
  AL_DEVICE bool has_load(int i) const { return i * kLanes < loads_left_; }

  AL_DEVICE void for_loads(auto use) const {
    AL_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (i == kCodeLoads && has_codes_) break;
      if (has_load(i)) use(i);
    }
  }

  template <class Bits>
  AL_DEVICE void fetch_scales(const char* scales) {
    AL_UNROLL
    for (int i = 0; i < kCodeLoads; ++i)
      scale_bits_[i] = *reinterpret_cast<const Bits*>(scales + scale_offsets_[i]);
  }

  // These two ask about the scales of the whole wave.
  AL_DEVICE bool are_powers_of_two() const {
    uint32_t any = 0;
    for (const uint32_t bits : scale_bits_.item) any |= bits;
    return !ballot(has_mantissa(any));
  }

  AL_DEVICE bool are_moderate() const {
    uint32_t least = UINT32_MAX, most = 0;
    for (const uint32_t bits : scale_bits_.item) least = min(least, bits), most = max(most, bits);
    return (ballot(is_moderate(least)) & ballot(is_moderate(most))) == kAllLanes;
  }

  AL_DEVICE void commit_codes(X* row) {
    if (has_exponents_) {
      AL_UNROLL
      for (int i = 0; i < kCodeLoads; ++i)
        scale_bits_[i] = bit_cast<uint32_t>(scale_value(field_, scale_bits_[i]));
    }
    if constexpr (std::is_same_v<X, bf16>) {
      const bool are_powers = are_powers_of_two();
      if (field_.data.dtype == kNativeE4M3 &&
          ((kRoundsInHardware && !are_powers) || are_moderate())) {
        if (are_powers) return store_runs(row, dequantize_quickly<true>);
        return store_runs(row, dequantize_quickly<false>);
      }
    }
    store_runs(row, [&](const Codes& codes, float scale) {
      return narrow<X>(from_e4m3(codes, field_.data.dtype) * scale);
    });
  }

  // Half of the lanes store their second 8 values first, so that 8 lanes cover all banks.
  AL_DEVICE void store_runs(X* row, auto dequantize) {
    const int first = lane() / 4 % 2;
    AL_UNROLL
    for (int i = 0; i < kCodeLoads; ++i) {
      if (!has_load(i)) continue;
      Codes codes;
      AL_UNROLL
      for (int w = 0; w < 4; ++w) codes.word[w] = first ? held_[i].word[w ^ 2] : held_[i].word[w];
      const auto halves =
          bit_cast<Array<Packed<X, 8>, 2>>(dequantize(codes, bit_cast<float>(scale_bits_[i])));
      X* const run = row + (i * kLanes + lane()) * kCodesPerLoad;
      store(run + first * 8, halves[0]);
      store(run + 8 - first * 8, halves[1]);
    }
  }

  const RowField& field_;
  const bool has_codes_ = is_fp8(field_.data.dtype);
  const bool has_exponents_ = field_.scales.dtype != DType::kF32;
  const int loads_left_ = field_.width / (has_codes_ ? kCodesPerLoad : 8) - lane();
  Array<int64_t, kCodeLoads> scale_offsets_;
  Array<Packed<X, 8>, kLoads> held_{};
  Array<uint32_t, kCodeLoads> scale_bits_{};
};

}  // namespace aiter_like
