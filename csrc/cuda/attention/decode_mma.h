// Q K and P V for a decoding warp, for each way that a cache may hold its keys and values.
// Queries come straight from global memory.
#pragma once

#include <ptx/hopper.h>

#include "kernels/common/fp8.h"
#include "matrix.h"

namespace aiter_like {

// 32 rows of a cache in shared memory. They are swizzled, not padded: when cp.async writes a line
// across a boundary of 128 bytes, it asks L2 for half as many sectors again.
template <int kBytes>
struct alignas(128) CachedRows {
  static constexpr int kRows = 32, kPitch = round_up(kBytes, 128);

  char bytes[kRows * kPitch];

  // Of the 16 bytes that are `chunk + mine` into row `row + my_row`. Only the last two vary between
  // lanes; `row` is a multiple of 4, and neither sum may carry.
  AL_DEVICE uint32_t address(int row, int chunk, uint32_t my_row, uint32_t mine) const {
    const uint32_t corner = ptx::shared_address(this) + my_row * kPitch + (mine ^ my_row % 8) * 16;
    return (corner ^ (chunk ^ row) % 8 * 16) + row * kPitch + chunk / 8 * 128;
  }

  // Lane l brings the address of row l, or null for zeros. After `chunks` a row is zeros too.
  AL_DEVICE void start_filling(const char* source, int chunks) {
    const int my_row = lane_id() / 8, mine = lane_id() % 8;
    Array<const char*, kRows / 4> from;  // all first, since shuffles would queue behind copies
    AL_UNROLL
    for (int row = 0; row < kRows; row += 4) from[row / 4] = shuffle(source, row + my_row);
    AL_UNROLL
    for (int row = 0; row < kRows; row += 4) {
      AL_UNROLL
      for (int chunk = 0; chunk < kBytes / 16; chunk += 8) {
        if (chunk + 8 > kBytes / 16 && chunk + mine >= kBytes / 16) continue;
        ptx::copy_16_async<true>(address(row, chunk, my_row, mine),
                                 from[row / 4] + mine * 16 + chunk * 16,
                                 from[row / 4] && chunk + mine < chunks);
      }
    }
  }

  // 8 rows and 4 chunks, to be multiplied along the rows.
  AL_DEVICE Array<uint32_t, 4> across(int row, int chunk) const {
    return ptx::ldmatrix(address(row, chunk, lane_id() % 8, lane_id() / 8));
  }

  // 16 rows and 2 chunks, to be multiplied down the columns.
  AL_DEVICE Array<uint32_t, 4> down(int row, int chunk) const {
    return ptx::ldmatrix_transposed(address(row, chunk, lane_id() % 16, lane_id() / 16));
  }
};

// A lane's part of each 16 columns of the queries.
using QueryStep = Array<uint32_t, 4>;

// For a cache of the queries' type.
template <class X, int kKeyDim, int kValueDim>
struct DecodeMma16Bit : WaveMatrix<X> {
  using Base = WaveMatrix<X>;
  using Keys = CachedRows<kKeyDim * 2>;
  using Values = CachedRows<kValueDim * 2>;
  using Output = Array<Floats<kValueDim / 4>, 2>;
  static constexpr int kOutputColumns = kValueDim, kSteps = kKeyDim / 16;

  Array<QueryStep, kSteps> queries{};

  AL_DEVICE void load_query(int r, const char* row, int width, bool /*is_fp8*/) {
    const X* const mine = reinterpret_cast<const X*>(row) + Base::lane_column();
    AL_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i) {
      if (i * 8 < width) queries[i / 2][i % 2 * 2 + r] = load<2>(mine + i * 8).word[0];
    }
  }

  AL_DEVICE void prepare_queries(bool /*is_fp8*/) {}

  AL_DEVICE auto scores(const Keys& keys, auto query) const {
    typename Base::Scores sums{};
    AL_UNROLL
    for (int step = 0; step < kSteps; step += 2) {
      const QueryStep early = query(step), late = query(step + 1);
      AL_UNROLL
      for (int n = 0; n < Keys::kRows / 8; ++n) {
        const auto k = keys.across(n * 8, step * 2);
        ptx::mma(X{}, &sums[0][2 * n], &sums[1][2 * n], early, k[0], k[1]);
        ptx::mma(X{}, &sums[0][2 * n], &sums[1][2 * n], late, k[2], k[3]);
      }
    }
    return sums;
  }

  static AL_DEVICE void add(Output& out, const typename Base::Probs& probs, const Values& values) {
    AL_UNROLL
    for (int k = 0; k < Values::kRows / 16; ++k) {
      AL_UNROLL
      for (int n = 0; n < kValueDim / 8; n += 2) {
        const auto v = values.down(k * 16, n);
        ptx::mma(X{}, &out[0][2 * n], &out[1][2 * n], probs[k], v[0], v[1]);
        ptx::mma(X{}, &out[0][2 * n + 2], &out[1][2 * n + 2], probs[k], v[2], v[3]);
      }
    }
  }
};

// For a cache of e5m2, or of the GPU's own e4m3. One instruction widens two values to fp16, so the
// products are in fp16. That holds fp8 queries too, and bf16 ones through Fp16Range.
template <class X, int kKeyDim, int kValueDim, class ToFp16>
struct DecodeMmaFp8 : WaveMatrixFp8 {
  using Keys = CachedRows<kKeyDim>;
  using Values = CachedRows<kValueDim>;
  using Output = Array<Floats<kValueDim / 4>, 2>;
  static constexpr int kOutputColumns = kValueDim, kSteps = kKeyDim / 16;
  static constexpr bool kIsScaled = std::is_same_v<X, bf16>;

  Array<QueryStep, kSteps> queries{};  // fp16, once prepared
  Floats<2> unscale{1, 1};

  AL_DEVICE uint32_t& word(int r, int i) { return queries[i / 2][i % 2 * 2 + r]; }

  AL_DEVICE void load_query(int r, const char* row, int width, bool is_fp8) {
    const char* const mine = row + lane_column() * (is_fp8 ? 1 : 2);
    AL_UNROLL
    for (int i = 0; i < 2 * kSteps; i += 2) {
      if (i * 8 >= width) continue;
      const auto* const words = reinterpret_cast<const uint32_t*>(mine + i * (is_fp8 ? 8 : 16));
      word(r, i) = words[0];
      if (!is_fp8) word(r, i + 1) = words[1];
    }
  }

  AL_DEVICE void prepare_queries(bool is_fp8) {
    AL_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (is_fp8) {
        AL_UNROLL
        for (int i = 0; i < 2 * kSteps; i += 2) {
          const auto [pairs] = ToFp16{}(word(r, i));
          word(r, i) = pairs[0], word(r, i + 1) = pairs[1];
        }
      } else if constexpr (kIsScaled) {
        Fp16Range range;
        AL_UNROLL
        for (int i = 0; i < 2 * kSteps; ++i) range.see(word(r, i));
        unscale[r] = range.settle();
        AL_UNROLL
        for (int i = 0; i < 2 * kSteps; ++i) word(r, i) = range.convert(word(r, i));
      }
    }
  }

  AL_DEVICE Scores scores(const Keys& keys, auto query) const {
    Scores sums{};
    AL_UNROLL
    for (int step = 0; step < kSteps; step += 4) {
      const Array<QueryStep, 4> steps{query(step), query(step + 1), query(step + 2),
                                      query(step + 3)};
      AL_UNROLL
      for (int n = 0; n < Keys::kRows / 8; ++n) {
        const auto bytes = keys.across(n * 8, step);
        AL_UNROLL
        for (int i = 0; i < 4; ++i) {
          const auto [k] = ToFp16{}(bytes[i]);
          ptx::mma(fp16{}, &sums[0][2 * n], &sums[1][2 * n], steps[i], k[0], k[1]);
        }
      }
    }
    if constexpr (kIsScaled) sums = {sums[0] * unscale[0], sums[1] * unscale[1]};
    return sums;
  }

  static AL_DEVICE void add(Output& out, const Probs& probs, const Values& values) {
    AL_UNROLL
    for (int k = 0; k < Values::kRows / 16; ++k) {
      AL_UNROLL
      for (int n = 0; n < kValueDim / 16; n += 2)
        add_columns<ToFp16>(out, n, probs[k], values.down(k * 16, n));
    }
  }
};

}  // namespace aiter_like
