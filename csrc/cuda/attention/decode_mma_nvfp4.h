// Q K and P V for a decoding warp, on an NVFP4 cache. Bound by the integer unit, which widens it.
//
// A code's bits, put in the low end of fp16's exponent, are its value times 2^-14. They are then
// multiplied by 2^7 times their scale, which is exact. Nibbles j and j + 4 of a word make a pair.
#pragma once

#include <ptx/packed.h>
#include <ptx/words.h>

#include <bit>

#include "attention/decode_mma.h"
#include "kernels/attention/common/softmax.h"

namespace aiter_like {

// 32 rows in shared memory, in swizzled chunks of 32 values. A word of scales serves two chunks.
template <int kDim>
struct alignas(128) Nvfp4Rows {
  static constexpr int kRows = 32, kWords = kDim / 64, kChunks = std::bit_ceil(kDim / 32u);

  char codes[kRows * kChunks * 16];
  uint32_t scales[kWords][kRows];

  AL_DEVICE uint32_t address(uint32_t row, uint32_t chunk) const {
    return ptx::shared_address(this) + (row * kChunks + (chunk ^ row * kChunks / 8 % kChunks)) * 16;
  }

  // Lane l brings the addresses of row l and its scales, or null. What is not read has scales of 0.
  AL_DEVICE void start_filling(const char* source, const char* source_scales, int width) {
    constexpr int kEach = kWaveSize / kChunks;  // rows in a pass
    const uint32_t my_row = uint32_t(lane_id()) / kChunks, mine = uint32_t(lane_id()) % kChunks;
    Array<const char*, kChunks> from;  // all first, since shuffles would queue behind copies
    AL_UNROLL
    for (int i = 0; i < kChunks; ++i) from[i] = shuffle(source, i * kEach + my_row);
    AL_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      ptx::copy_16_async<true>(address(i * kEach + my_row, mine), from[i] + mine * 16,
                               from[i] && int(mine) * 32 < width);
    }
    AL_UNROLL
    for (int w = 0; w < kWords; ++w) {
      ptx::copy_4_async(ptx::shared_address(&scales[w][lane_id()]), source_scales + w * 4,
                        source && w * 64 < width);
    }
  }
};

template <class X, int kKeyDim, int kValueDim>
struct DecodeMmaNvfp4 : WaveMatrix<fp16> {
  using Keys = Nvfp4Rows<kKeyDim>;
  using Values = Nvfp4Rows<kValueDim>;
  using Output = Array<Floats<kValueDim / 4>, 2>;
  static constexpr int kOutputColumns = kValueDim, kSteps = kKeyDim / 16;
  static constexpr uint32_t k128 = 0x58005800;  // in both halves

  // Of queries and of results, a lane has eight of every 32 columns.
  static constexpr int kRun = 8;
  static AL_DEVICE int lane_column() { return sharer() * kRun; }
  static AL_DEVICE constexpr int column(int i) { return i / kRun * 32 + i % kRun; }

  Array<QueryStep, kSteps> queries{};  // fp16 and paired as the keys are, once prepared
  Floats<2> unscale{128, 128};

  AL_DEVICE uint32_t& word(int r, int i) { return queries[i / 2][i % 2 * 2 + r]; }

  AL_DEVICE void load_query(int r, const char* row, int width, bool /*is_fp8*/) {
    AL_UNROLL
    for (int i = 0; i < 2 * kSteps; i += 4) {
      if (i * 8 >= width) continue;
      const auto run = load<kRun>(reinterpret_cast<const X*>(row) + lane_column() + i * 8);
      AL_UNROLL
      for (int j = 0; j < 4; ++j) word(r, i + j) = run.word[j];
    }
  }

  AL_DEVICE void prepare_queries(bool /*is_fp8*/) {
    AL_UNROLL
    for (int r = 0; r < 2; ++r) {
      if constexpr (std::is_same_v<X, bf16>) {
        Fp16Range range;
        AL_UNROLL
        for (int i = 0; i < 2 * kSteps; ++i) range.see(word(r, i));
        unscale[r] *= range.settle();
        AL_UNROLL
        for (int i = 0; i < 2 * kSteps; ++i) word(r, i) = range.convert(word(r, i));
      }
      AL_UNROLL
      for (int i = 0; i < 2 * kSteps; i += 4) {
        const Array<uint32_t, 4> run{word(r, i), word(r, i + 1), word(r, i + 2), word(r, i + 3)};
        AL_UNROLL
        for (int j = 0; j < 4; ++j)
          word(r, i + j) = ptx::permute(run[j / 2], run[j / 2 + 2], j % 2 ? 0x7632 : 0x5410);
      }
    }
  }

  // Four e4m3 scales, as two pairs.
  static AL_DEVICE Array<uint32_t, 2> factors(uint32_t scales) {
    const auto [pairs] = native_e4m3_to_fp16(scales);
    return {ptx::mul_f16x2(pairs[0], k128), ptx::mul_f16x2(pairs[1], k128)};
  }

  static AL_DEVICE Array<uint32_t, 4> dequantize(uint32_t codes, uint32_t factors) {
    constexpr uint32_t kCarries = 0x70707070;  // take each sign to the top of its byte
    const uint32_t even = (codes & 0x0F0F0F0F) * 2 + kCarries;
    const uint32_t odd = (codes >> 3 & 0x1E1E1E1E) + kCarries;
    const auto pair = [&](uint32_t bytes) { return ptx::mul_f16x2(bytes & 0x8E008E00, factors); };
    return {pair(even << 8), pair(odd << 8), pair(even), pair(odd)};
  }

  AL_DEVICE Scores scores(const Keys& keys, auto query) const {
    Scores sums{};
    const uint32_t my_groups = sharer() < 2 ? 0x20 : 0x31;
    AL_UNROLL
    for (int w = 0; w < Keys::kWords; ++w) {
      Array<uint32_t, 4> scales;
      AL_UNROLL
      for (int n = 0; n < 4; ++n)
        scales[n] = factors(ptx::permute(keys.scales[w][n * 8 + row(0)], 0, my_groups))[0];
      AL_UNROLL
      for (int chunk = 2 * w; chunk < 2 * w + 2; ++chunk) {
        const QueryStep early = query(2 * chunk), late = query(2 * chunk + 1);
        const auto codes = ptx::ldmatrix(keys.address(lane_id(), chunk));
        AL_UNROLL
        for (int n = 0; n < 4; ++n) {
          const auto k = dequantize(codes[n], ptx::repeat_half(scales[n], chunk % 2));
          ptx::mma(fp16{}, &sums[0][2 * n], &sums[1][2 * n], early, k[0], k[1]);
          ptx::mma(fp16{}, &sums[0][2 * n], &sums[1][2 * n], late, k[2], k[3]);
        }
      }
    }
    return {sums[0] * unscale[0], sums[1] * unscale[1]};
  }

  // P is at most 2^8, so it has room to make up the values' 2^-7.
  static AL_DEVICE void add(Output& out, Probs probs, const Values& values) {
    static_assert(kHeadroom <= 8);
    AL_UNROLL
    for (int i = 0; i < 8; ++i) probs[i / 4][i % 4] = ptx::mul_f16x2(probs[i / 4][i % 4], k128);
    const uint32_t my_groups = lane_id() < 16 ? 0x6240 : 0x7351;
    AL_UNROLL
    for (int w = 0; w < Values::kWords; ++w) {
      Array<Array<uint32_t, 2>, 4> scales;
      AL_UNROLL
      for (int n = 0; n < 4; ++n) {
        const auto [two] = load<2>(&values.scales[w][n * 8 + lane_key()]);
        scales[n] = factors(ptx::permute(two[0], two[1], my_groups));
      }
      AL_UNROLL
      for (int chunk = 2 * w; chunk < 2 * w + 2; ++chunk) {
        const auto codes = ptx::ldmatrix_transposed(values.address(lane_id(), chunk));
        AL_UNROLL
        for (int k = 0; k < 2; ++k) {
          const auto early = dequantize(codes[2 * k], scales[2 * k][chunk % 2]);
          const auto late = dequantize(codes[2 * k + 1], scales[2 * k + 1][chunk % 2]);
          AL_UNROLL
          for (int j = 0; j < 4; ++j) {
            const int i = chunk * kRun + j;
            float upper[] = {out[0][i], out[0][i + 4]}, lower[] = {out[1][i], out[1][i + 4]};
            ptx::mma(fp16{}, upper, lower, probs[k], early[j], late[j]);
            out[0][i] = upper[0], out[0][i + 4] = upper[1];
            out[1][i] = lower[0], out[1][i + 4] = lower[1];
          }
        }
      }
    }
  }
};

}  // namespace aiter_like
