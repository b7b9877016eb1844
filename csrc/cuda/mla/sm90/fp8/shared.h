// The shared memory of the fp8 MLA kernel (kernel.h), and what its two products have in common.
#pragma once

#include <ptx/half2.h>

#include "mla/sm90/transposed.h"

namespace aiter_like {

// 64 keys as they lie in the cache. The rope part takes 64 or 128 bytes of its subtile's rows, and
// once it has been scored, P takes its place.
struct Fp8Stage {
  static constexpr int kKeys = SmemTileSw128::kRows, kWarpKeys = kKeys / 4;
  static constexpr int kLatentSubtiles = kMLAMaxLatent / SmemTileSw128::kRowBytes;

  SmemTileSw128 latent[kLatentSubtiles], rope;

  AL_DEVICE uint32_t address() const { return ptx::shared_address(this); }
};

// A stage's e8m0 scales. fp16 lacks their range, so each is a key's `unit` times a factor of at
// most
// 64. Quantized times their factor are exact in fp16 while a key's scales are within 2^21 of each
// other.
struct GroupScales {
  static constexpr int kColumns = 64, kGroups = kMLAMaxLatent / kColumns;

  struct alignas(8) Unit {
    float value, log2;
  };

  alignas(16) fp16 by_key[Fp8Stage::kKeys][kGroups];
  alignas(16) fp16 by_group[kGroups][Fp8Stage::kKeys];  // at `place(key)`
  Unit units[Fp8Stage::kKeys];

  // The keys of a lane's left operands of P V lie side by side.
  static AL_DEVICE int place(int key) { return key / 2 % 4 * 16 + key / 8 * 2 + key % 2; }
};

template <class Policy>
struct Fp8Shared {
  static constexpr bool kHasGroups = Policy::kFeatures & kTmaGroupScales;
  static constexpr int kRows = tile_rows(Policy::kFeatures), kLaneRows = kRows / 4;
  static constexpr int kRopeSubtile = Fp8Stage::kLatentSubtiles * (kHasGroups ? 2 : 1);
  static constexpr int kStages = kHasGroups && kRows == 64 ? 3 : 4;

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

  Fp8Stage stages[kStages];
  char queries[kRopeSubtile + 1][kRows * SmemTileSw128::kRowBytes];  // swizzled like the keys
  Metadata metadata[kStages];
  alignas(16) float tops[kRows][4];  // from each QK warp
  RowValues row_max, query_factors;
  GroupScales scales[kHasGroups ? kStages : 1];

  // The `step`-th 32 bytes of the queries' rows, as a right operand.
  AL_DEVICE uint64_t query_step(int step) const {
    return Descriptor::of(ptx::shared_address(queries)) +
           (step / 4 * sizeof queries[0] + step % 4 * 32);
  }
};

using Operand = Array<uint32_t, 4>;

// A product whose left operand is fp8 in shared memory, and is widened in registers while earlier
// steps are multiplied. Each of the kLoads calls of `load(i)` gives the fp8 values of two steps,
// which `widen(i, quantized)` turns into operands for `multiply(i, step, operand)`. Up to four
// steps run at a time, and may still be running when this returns.
//
// A warpgroup that has the tensor cores to itself must leave no gaps. So with kIsAlone it loads
// further ahead and commits each step, which takes more registers.
template <int kLoads, bool kIsAlone>
AL_DEVICE void multiply_widened(auto load, auto widen, auto multiply) {
  constexpr int kAhead = kIsAlone ? 2 : 1, kGroup = kIsAlone ? 1 : 2;
  Array<Operand, kLoads> quantized;
  AL_UNROLL
  for (int i = 0; i < kAhead; ++i) quantized[i] = load(i);
  AL_UNROLL
  for (int i = 0; i < kLoads; ++i) {
    Array<Operand, 2> operands = widen(i, quantized[i]);
    if (!kIsAlone) ptx::pin(operands[0]), ptx::pin(operands[1]);
    if (i + kAhead < kLoads) quantized[i + kAhead] = load(i + kAhead);
    AL_UNROLL
    for (int first = 0; first < 2; first += kGroup) {
      if (kIsAlone) ptx::pin(operands[first]);
      ptx::wgmma_begin();
      AL_UNROLL
      for (int step = first; step < first + kGroup; ++step) multiply(i, step, operands[step]);
      ptx::wgmma_commit();
      if (i > 0 && (kIsAlone || i + 1 < kLoads)) ptx::wgmma_wait<4 / kGroup - 1>();
    }
  }
}

}  // namespace aiter_like
