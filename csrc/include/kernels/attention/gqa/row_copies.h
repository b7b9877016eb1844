// Brings 32 rows to shared memory for the portable GQA kernel, with 8 lanes on a row.
//
// fp8 and e2m1 land at the start of a 16-bit row, and are widened in place. Their scales land in 8
// words at its end, the last of which is in the padding and outlives the widening.
#pragma once

#include <algorithm>

#include "copies.h"
#include "kernels/attention/common/fp8_scores.h"
#include "kernels/common/fp4.h"
#include "params/attention.h"

namespace aiter_like {

// The threads that work on one tile: a block, or one of its waves.
template <bool kIsOneWave>
struct ThreadGroup {
  static AL_DEVICE uint32_t index() { return kIsOneWave ? lane_id() : threadIdx.x; }
  static AL_DEVICE uint32_t count() { return kIsOneWave ? kWaveSize : blockDim.x; }
  static AL_DEVICE void sync() { kIsOneWave ? sync_wave() : sync_block(); }
};

// A lane widens up to kMostChunks at once.
template <class Policy, class T, int kDim, int kPitch, int kThreads, bool kIsReadOnce,
          int kMostChunks>
class RowCopies {
 public:
  using Format = typename Policy::Format;
  static constexpr int kRows = 32;
  using Rows = T[kRows][kPitch];

  // Lane l brings the address of row l % 32, or null for zeros. All after `chunks` is zeros too.
  AL_DEVICE void start(Rows& rows, const char* address, int chunks, bool has_bytes,
                       bool is_aligned) {
    if constexpr (kCopiesNeedAlignment) {
      if (!is_aligned) [[unlikely]]
        return for_each_chunk(rows, address, chunks, true,
                              [&](auto... copy) { values_.start_unaligned(copy...); });
    }
    for_each_chunk(rows, address, chunks, has_bytes, [&](auto... copy) { values_.start(copy...); });
  }

  AL_DEVICE void start_scales(Rows& rows, const char* address, int width, bool is_nvfp4) {
    if (!has_rows()) return;
    const int word = is_nvfp4 ? chunk(0) : kLanesPerRow - 1 - chunk(0);
    const auto from = sources(address);
    AL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      scales_.start(pass, scale_words(rows[row(pass)]) + chunk(0),
                    word < (is_nvfp4 ? width / 64 : 1) ? from[pass] : CopySource::of(nullptr),
                    word * 4);
    }
  }

  AL_DEVICE void land(Rows& rows, bool has_scales) const {
    if (!has_rows()) return;
    AL_UNROLL
    for (int i = 0; i < kPasses * kChunks; ++i) {
      if (Format::kHas16Bit || has_fp8_chunk(i % kChunks))
        values_.land(i, &rows[row(i / kChunks)][chunk(i % kChunks) * kRun]);
    }
    if (!has_scales) return;
    sync_wave();
    AL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      scales_.land(pass, scale_words(rows[row(pass)]) + chunk(0));
  }

  static AL_DEVICE float row_scale(const T* row) {
    return *reinterpret_cast<const float*>(row + kDim);
  }

  // A lane converts 16 values at a time, and the results cover what its neighbours convert.
  static AL_DEVICE void widen(const AttentionParams& p, Rows& rows, bool applies_row_scales) {
    constexpr int kAtOnce = std::clamp(kMostChunks / kFp8Chunks, 1, kPasses);  // passes
    if (!has_rows()) return;
    if (Format::is_nvfp4(p)) [[unlikely]]
      return widen_nvfp4(rows);
    AL_NO_UNROLL
    for (int pass = 0; pass < kPasses; pass += kAtOnce) {
      const auto row_of = [&](int i) { return rows[row(pass + i / kFp8Chunks)]; };
      Array<Packed<fp8, 16>, kAtOnce * kFp8Chunks> bytes;
      AL_UNROLL
      for (int i = 0; i < kAtOnce * kFp8Chunks; ++i)
        bytes[i] = load<16>(reinterpret_cast<const fp8*>(row_of(i) + chunk(i % kFp8Chunks) * 8));
      sync_wave();
      AL_UNROLL
      for (int i = 0; i < kAtOnce * kFp8Chunks; ++i) {
        if (!has_fp8_chunk(i % kFp8Chunks)) continue;
        T* const to = row_of(i) + chunk(i % kFp8Chunks) * 16;
        if constexpr (kHasFp8Scores<Policy>) {
          store(to, e4m3_run_to_fp16(bytes[i]));
        } else if (applies_row_scales) [[unlikely]] {
          store_widened(to, to + 8, bytes[i], p.k.dtype, row_scale(row_of(i)));
        } else {
          store_widened(to, to + 8, bytes[i], p.k.dtype);
        }
      }
    }
  }

 private:
  static constexpr int kLanesPerRow = 8, kRowsPerPass = kThreads / kLanesPerRow;
  static constexpr int kPasses = ceil_div(kRows, kRowsPerPass);
  static constexpr int kRun = 16 / sizeof(T);  // a chunk, which is what a lane copies at once
  static constexpr int kFp8Chunks = ceil_div(kDim / 16, kLanesPerRow);  // for a lane and a row
  static constexpr int kChunks = Format::kHas16Bit ? kDim / 8 / kLanesPerRow : kFp8Chunks;

  static AL_DEVICE bool has_rows() {
    return kRowsPerPass <= kRows || wave_id() * kWaveSize < kRows * kLanesPerRow;
  }
  static AL_DEVICE int row(int pass) {
    return pass * kRowsPerPass + ThreadGroup<kThreads == kWaveSize>::index() / kLanesPerRow;
  }
  static AL_DEVICE int chunk(int i) { return i * kLanesPerRow + threadIdx.x % kLanesPerRow; }
  static AL_DEVICE bool has_fp8_chunk(int i) {
    return (i + 1) * kLanesPerRow <= kDim / 16 || chunk(i) < kDim / 16;
  }
  static AL_DEVICE uint32_t* scale_words(T* row) {
    return reinterpret_cast<uint32_t*>(row + kDim) - (kLanesPerRow - 1);
  }

  // All at once, since shuffles would queue behind copies.
  static AL_DEVICE Array<CopySource, kPasses> sources(const char* address) {
    Array<CopySource, kPasses> from;
    AL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      from[pass] = {shuffle(CopySource::of(address).bytes, row(pass))};
    return from;
  }

  static AL_DEVICE void for_each_chunk(Rows& rows, const char* address, int chunks, bool is_fp8,
                                       auto copy) {
    if (!has_rows()) return;
    const auto from = sources(address);
    AL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      T* const to = &rows[row(0)][chunk(0) * kRun] + pass * kRowsPerPass * kPitch;
      AL_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        if (is_fp8 && !has_fp8_chunk(i)) continue;
        copy(pass * kChunks + i, to + i * kLanesPerRow * kRun,
             !Format::kIsNarrow || chunk(i) < chunks ? from[pass] : CopySource::of(nullptr),
             chunk(0) * 16 + i * kLanesPerRow * 16);
      }
    }
  }

  // A code times its scale is exact in 16 bits.
  static AL_DEVICE void widen_nvfp4(Rows& rows) {
    AL_NO_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      T* const mine = rows[row(pass)];
      Array<Packed<T, 4>, kFp8Chunks> codes;
      Array<uint32_t, kFp8Chunks> scales;
      AL_UNROLL
      for (int i = 0; i < kFp8Chunks; ++i) {
        codes[i] = load<4>(mine + chunk(i) * 4);
        scales[i] = reinterpret_cast<const uint8_t*>(scale_words(mine))[chunk(i)];
      }
      sync_wave();
      AL_UNROLL
      for (int i = 0; i < 2 * kFp8Chunks; ++i) {
        if (!has_fp8_chunk(i / 2)) continue;
        store(mine + chunk(i / 2) * 16 + i % 2 * 8,
              narrow<T>(from_e2m1(codes[i / 2].word[i % 2]) *
                        group_scale(DType::kE4M3, scales[i / 2])));
      }
    }
  }

  Copies<kPasses * kChunks, kIsReadOnce> values_;
  Copies<kPasses, kIsReadOnce, 4> scales_;
};

}  // namespace aiter_like
