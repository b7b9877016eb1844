// The shared memory of the kernel for quantised caches (kernel.h), and what its two products have
// in common.
#pragma once

#include <ptx/packed.h>

#include "mla/sm90/transposed.h"

namespace aiter_like {

constexpr int kTileKeys = SmemTileSw128::kRows, kWarpKeys = kTileKeys / 4;

// 64 keys as they lie in the cache. The rope part takes 64 or 128 bytes of its subtile's rows, and
// once it has been scored, P takes its place.
template <bool kIsFp4>
struct QuantizedStage {
  static constexpr int kLatentSubtiles = kMLAMaxLatent / SmemTileSw128::kRowBytes >> kIsFp4;

  SmemTileSw128 latent[kLatentSubtiles], rope;

  AL_DEVICE uint32_t address() const { return ptx::shared_address(this); }
};

// A stage's e8m0 scales. fp16 lacks their range, so each is a key's `unit` times an fp16 factor.
// Codes times their factor are exact while a key's scales are within 2^21 of each other.
template <bool kIsFp4>
struct GroupScales {
  static constexpr int kColumns = kIsFp4 ? 32 : 64, kGroups = kMLAMaxLatent / kColumns;
  // As powers of two: a key's largest factor, and its largest scale in units.
  static constexpr int kTopFactor = kIsFp4 ? 15 : 6, kTopScale = kIsFp4 ? 1 : 6;

  struct alignas(8) Unit {
    float value, log2;
  };

  alignas(16) fp16 by_key[kGroups / 8][kTileKeys][8];
  alignas(16) fp16 by_group[kGroups][kTileKeys];  // at `place(key)`
  Unit units[kTileKeys];

  // The keys of a lane's left operands of P V lie side by side.
  static AL_DEVICE int place(int key) { return key / 2 % 4 * 16 + key / 8 * 2 + key % 2; }
};

template <class Policy>
struct QuantizedShared {
  static constexpr bool kHasGroups = Policy::kFeatures & k16BitRows;  // and so a 16-bit rope part
  static constexpr bool kWidensKeys = !(Policy::kFeatures & kFp8Queries);
  static constexpr bool kIsFp4 = Policy::kFeatures & kE2M1Rows;
  using Stage = QuantizedStage<kIsFp4>;
  using Scales = GroupScales<kIsFp4>;

  static constexpr int kRows = tile_rows(Policy::kFeatures), kLaneRows = kRows / 4;
  static constexpr int kRopeSubtile = kMLAMaxLatent / SmemTileSw128::kRowBytes << kWidensKeys;
  static constexpr int kGroup =
      kRows < 64 && kHasGroups ? 2 : 1;  // for `multiply_widened`, as registers allow
  static constexpr int kStages = kIsFp4 ? 5 : kWidensKeys && kRows == 64 ? 3 : 4;

  // A value for each row, with four of a lane's rows side by side.
  struct RowValues {
    alignas(16) float values[kRows];

    AL_DEVICE float& operator[](int row) {
      return values[(row & ~14) | (row & 6) << 1 | (row & 8) >> 2];
    }

    AL_DEVICE Floats<kLaneRows> of_my_rows() const {
      Array<Packed<float, 4>, kLaneRows / 4> runs;
      AL_UNROLL
      for (int i = 0; i < kLaneRows / 4; ++i)
        runs[i] = load<4>(values + 16 * i + lane_id() % 4 * 4);
      return bit_cast<Floats<kLaneRows>>(runs);
    }
  };

  // What goes round the ring beside a stage.
  struct Metadata {
    alignas(16) float row_sums[kRows][4];  // from each QK warp, with an item's last tile
    RowValues row_max;                     // likewise
    RowValues rescale;                     // for the output so far, if `must_rescale`
    union {
      uint64_t valid;  // a bit for each key
      uint16_t valid_of_warp[4];
    };
    int must_rescale;
    Barrier full, has_probs, empty;
  };

  Stage stages[kStages];
  char queries[kRopeSubtile + 1][kRows * SmemTileSw128::kRowBytes];  // swizzled like the keys
  Metadata metadata[kStages];
  alignas(16) float tops[kRows][4];  // from each QK warp
  RowValues row_max;
  RowValues row_factors;  // which make scores base-2 logarithms
  Scales scales[kHasGroups ? kStages : 1];

  // The `step`-th 32 bytes of the queries' rows, as a right operand.
  AL_DEVICE uint64_t query_step(int step) const {
    return Descriptor::of(ptx::shared_address(queries)) +
           (step / 4 * sizeof queries[0] + step % 4 * 32);
  }
};

constexpr int kPvThreads = 2 * kWarpgroup;  // the block's first
constexpr int kQkBarrier = 1, kPvBarrier = 2;

AL_DEVICE void sync_qk_warpgroup() { ptx::sync_named<kQkBarrier, kWarpgroup>(); }

using Operand = Array<uint32_t, 4>;

// Eight e2m1 codes as fp16, times 2^-14: a code's exponent becomes the low bits of fp16's. Pair j
// has codes j and j + 4.
AL_DEVICE Array<uint32_t, 4> shift_e2m1_into_fp16(uint32_t codes) {
  constexpr uint32_t kSigns = 0x80808080, kFields = 0x8E008E00;
  const uint32_t even = ptx::select_bits(kSigns, codes << 4, codes << 1);
  const uint32_t odd = ptx::select_bits(kSigns, codes, codes >> 3);
  return {even << 8 & kFields, odd << 8 & kFields, even & kFields, odd & kFields};
}

// A product whose left operand is quantised in shared memory, and is widened in registers while
// earlier steps are multiplied. Each of the kLoads calls of `load(i)` comes kAhead early, and gives
// kParts parts of two steps. `widen(part, quantized)` turns one into operands for `multiply(part,
// step, operand)`. Two groups of kGroup parts run at a time, and may still be running when this
// returns.
template <int kLoads, int kParts, int kGroup, int kAhead>
AL_DEVICE void multiply_widened(auto load, auto widen, auto multiply) {
  Array<Operand, kLoads> quantized;
  AL_UNROLL
  for (int i = 0; i < kAhead; ++i) quantized[i] = load(i);
  AL_UNROLL
  for (int first = 0; first < kLoads * kParts; first += kGroup) {
    if (first >= 2 * kGroup) ptx::wgmma_wait<1>();
    Array<Array<Operand, 2>, kGroup> operands;
    AL_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      const int part = first + j, i = part / kParts;
      operands[j] = widen(part, quantized[i]);
      ptx::pin(operands[j][0]), ptx::pin(operands[j][1]);
      if ((part + 1) % kParts == 0 && i + kAhead < kLoads) quantized[i + kAhead] = load(i + kAhead);
    }
    ptx::wgmma_begin();
    AL_UNROLL
    for (int j = 0; j < 2 * kGroup; ++j) multiply(first + j / 2, j % 2, operands[j / 2][j % 2]);
    ptx::wgmma_commit();
  }
}

}  // namespace aiter_like
