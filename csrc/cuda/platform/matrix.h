// Attention's two products for 16 query rows and 32 keys, on mma.sync. hip/platform/matrix.h is its
// twin. Operands are rows of shared memory, kPitch elements apart.
#pragma once

#include <ptx/matrix.h>

#include "kernels/common/fp8.h"
#include "kernels/common/reduce.h"

namespace aiter_like {

// How a warp holds 16 rows of results, for mma.sync and wgmma alike: four lanes share rows r and
// r + 8, and each has two of every eight columns.
struct AccumulatorLayout {
  static constexpr int kRows = 16, kLaneRows = 2, kRun = 2;

  static AL_DEVICE int row(int r) { return lane_id() / 4 + 8 * r; }

  // A lane's i-th value of a row is in column lane_column() + column(i).
  static AL_DEVICE int lane_column() { return lane_id() % 4 * 2; }
  static AL_DEVICE constexpr int column(int i) { return i / 2 * 8 + i % 2; }

  // Of scores, the columns are keys.
  static AL_DEVICE int lane_key() { return lane_column(); }
  static AL_DEVICE constexpr int key(int i) { return column(i); }

  static AL_DEVICE bool is_within(int i, int width) { return column(i) / 32 * 32 < width; }

  template <class Op>
  static AL_DEVICE float row_reduce(float value, Op op) {
    return subwarp_reduce<4>(value, op);
  }
};

// 16 columns of results, from column 16 * step on, rounded into the left operand of a product.
template <class X, int kCount>
AL_DEVICE Array<uint32_t, 4> to_operand(const Array<Floats<kCount>, 2>& rows, int step) {
  Array<uint32_t, 4> operand;
  AL_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int at = 4 * step + i / 2 * 2;
    operand[i] = pack_pair(X{}, rows[i % 2][at], rows[i % 2][at + 1]);
  }
  return operand;
}

// Four fp8 values in the hardware's own format, which fp16 holds exactly.
AL_DEVICE Packed<fp16, 4> native_e4m3_to_fp16(uint32_t values) {
  if constexpr (kNativeE4M3 == DType::kOther)
    __builtin_unreachable();
  else
    return bit_cast<Packed<fp16, 4>>(ptx::cvt_f16x2_e4m3x2(values));
}

struct E4M3ToFp16 {
  AL_DEVICE Packed<fp16, 4> operator()(uint32_t values) const {
    return native_e4m3_to_fp16(values);
  }
};

// e5m2 is fp16's upper byte.
struct E5M2ToFp16 {
  AL_DEVICE Packed<fp16, 4> operator()(uint32_t values) const {
    return bit_cast<Packed<fp16, 4>>(ptx::spread_bytes(values));
  }
};

// Brings a bf16 row that four lanes share into fp16's range, by a power of two. fp16 then holds it
// exactly down to 2^-31 of its largest value.
struct Fp16Range {
  float top = 0x1p-100f, factor;

  AL_DEVICE void see(uint32_t pair) { top = fmaxf(top, max_abs(unpack_pair(bf16{}, pair))); }

  // After this lane has seen the whole row. Returns the power of two that undoes the scaling.
  AL_DEVICE int settle_exponent() {
    const int exponent = (bit_cast<int>(top) >> 23) - 127 - 14;
    factor = power_of_two(-exponent);
    return exponent;
  }

  // After the four lanes have seen it between them. Returns what undoes the scaling.
  AL_DEVICE float settle() {
    top = subwarp_reduce<4>(top, Max{});
    return power_of_two(settle_exponent());
  }

  AL_DEVICE uint32_t convert(uint32_t pair) const {
    return narrow<fp16>(unpack_pair(bf16{}, pair) * factor).word[0];
  }
};

// From sm89 on, X may be fp8, for the scores alone.
template <class X>
struct WaveMatrix : AccumulatorLayout {
  using Element = X;

  static constexpr int kKeys = 32, kLaneKeys = 8;
  static constexpr int kTerms = 16 / sizeof(X);  // that a lane reads at once
  static constexpr int kStep = 4 * kTerms;       // columns of a query that one `Query` holds
  static constexpr int kOutputColumns = 128;
  static constexpr int kPadding =
      kTerms;  // after a row: an odd number of 16 bytes spreads over banks
  static constexpr int kValuePadding = kPadding;

  using Query = Array<Array<uint32_t, 4>, 2>;
  using Probs = Array<Array<uint32_t, 4>, 2>;
  using Scores = Array<Floats<kLaneKeys>, kLaneRows>;
  using Output = Array<Floats<kOutputColumns / 4>, kLaneRows>;

  // This lane's row address for loading 16 rows of 32 bytes.
  template <int kPitch>
  static AL_DEVICE uint32_t tile16_address(const X* corner) {
    return ptx::shared_address(corner + lane_id() % 16 * kPitch + lane_id() / 16 * kTerms);
  }

  template <int kPitch>
  static AL_DEVICE Query load_query(const X* rows) {
    return {ptx::ldmatrix(tile16_address<kPitch>(rows)),
            ptx::ldmatrix(tile16_address<kPitch>(rows + 2 * kTerms))};
  }

  template <int kPitch>
  static AL_DEVICE void add_scores(Scores& scores, const Query& query, const X* keys) {
    const X* const mine = keys + lane_id() % 8 * kPitch + lane_id() / 8 * kTerms;
    AL_UNROLL
    for (int n = 0; n < kKeys / 8; ++n) {
      const auto k = ptx::ldmatrix(ptx::shared_address(mine + n * 8 * kPitch));
      ptx::mma(X{}, &scores[0][2 * n], &scores[1][2 * n], query[0], k[0], k[1]);
      ptx::mma(X{}, &scores[0][2 * n], &scores[1][2 * n], query[1], k[2], k[3]);
    }
  }

  // `add_scores` for kCount queries, whose columns are kApart steps apart.
  template <int kPitch, int kCount, int kApart>
  static AL_DEVICE void add_many_scores(Scores& scores, const Query* queries, const X* keys) {
    AL_UNROLL
    for (int i = 0; i < kCount; ++i)
      add_scores<kPitch>(scores, queries[i], keys + i * kApart * kStep);
  }

  // Four lanes share a row. For `add_dots`, each may hold any quarter of its columns.
  static constexpr int kSharers = 4;
  static AL_DEVICE int sharer() { return lane_id() % 4; }
  static AL_DEVICE int lane_of_sharer(int i) { return lane_id() / 4 * 4 + i; }

  // `add_scores` for rows in registers. `keys` starts at the columns that this lane holds.
  template <int kPitch>
  static AL_DEVICE void add_dots(Scores& scores, const Packed<X, kTerms>* rows, const X* keys) {
    AL_UNROLL
    for (int n = 0; n < kKeys / 8; ++n) {
      const auto k = load<kTerms>(keys + (n * 8 + lane_id() / 4) * kPitch);
      AL_UNROLL
      for (int w = 0; w < 4; w += 2) {
        ptx::mma(X{}, &scores[0][2 * n], &scores[1][2 * n],
                 {rows[0].word[w], rows[1].word[w], rows[0].word[w + 1], rows[1].word[w + 1]},
                 k.word[w], k.word[w + 1]);
      }
    }
  }

  static AL_DEVICE Probs to_probs(const Scores& scores) {
    return {to_operand<X>(scores, 0), to_operand<X>(scores, 1)};
  }

  template <int kPitch>
  static AL_DEVICE void add_values(Output& out, const Probs& probs, const X* values) {
    AL_UNROLL
    for (int k = 0; k < kKeys / 16; ++k) {
      AL_UNROLL
      for (int n = 0; n < kOutputColumns / 16; ++n) {
        const auto v =
            ptx::ldmatrix_transposed(tile16_address<kPitch>(values + k * 16 * kPitch + n * 16));
        ptx::mma(X{}, &out[0][4 * n], &out[1][4 * n], probs[k], v[0], v[1]);
        ptx::mma(X{}, &out[0][4 * n + 2], &out[1][4 * n + 2], probs[k], v[2], v[3]);
      }
    }
  }
};

// Whether fp8 mma.sync is an instruction of its own. Other GPUs widen both operands for each.
constexpr bool kHasFp8Mma = AL_ARCH == 89 || AL_ARCH >= 120;

// For values that are fp8 too. They are widened to fp16 on their way from shared memory.
struct WaveMatrixFp8 : WaveMatrix<fp8> {
  // Of results, a lane has four of every sixteen columns.
  static constexpr int kRun = 4;
  static AL_DEVICE int lane_column() { return sharer() * kRun; }
  static AL_DEVICE constexpr int column(int i) { return i / kRun * 16 + i % kRun; }

  static AL_DEVICE Probs to_probs(const Scores& scores) {
    return WaveMatrix<fp16>::to_probs(scores);
  }

  // For 16 keys and the n-th and next 16 columns, as a transposing ldmatrix gives them: a word is
  // two columns of one key, then of the next. Even and odd columns take a product each.
  template <class ToFp16 = E4M3ToFp16>
  static AL_DEVICE void add_columns(auto& out, int n, const Array<uint32_t, 4>& probs,
                                    const Array<uint32_t, 4>& bytes) {
    AL_UNROLL
    for (int next = 0; next < 2; ++next) {
      const auto early = ToFp16{}(ptx::swap_middle_bytes(bytes[2 * next]));
      const auto late = ToFp16{}(ptx::swap_middle_bytes(bytes[2 * next + 1]));
      AL_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        const int i = (n + next) * kRun + odd;
        float upper[] = {out[0][i], out[0][i + 2]}, lower[] = {out[1][i], out[1][i + 2]};
        ptx::mma(fp16{}, upper, lower, probs, early.word[odd], late.word[odd]);
        out[0][i] = upper[0], out[0][i + 2] = upper[1];
        out[1][i] = lower[0], out[1][i + 2] = lower[1];
      }
    }
  }

  template <int kPitch>
  static AL_DEVICE void add_values(Output& out, const Probs& probs, const fp8* values) {
    AL_UNROLL
    for (int k = 0; k < kKeys / 16; ++k) {
      AL_UNROLL
      for (int n = 0; n < kOutputColumns / 16; n += 2) {
        add_columns(
            out, n, probs[k],
            ptx::ldmatrix_transposed(tile16_address<kPitch>(values + k * 16 * kPitch + n * 16)));
      }
    }
  }
};

}  // namespace aiter_like
