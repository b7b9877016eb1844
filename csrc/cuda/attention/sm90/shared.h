// The parameters and shared memory of Hopper's prefill.
#pragma once

#include <ptx/tma.h>

#include "kernels/attention/common/policy.h"
#include "params/attention.h"
#include "sm90/pipeline.h"

namespace aiter_like {

struct Sm90PrefillParams : AttentionParams {
  int box_rows;  // that one copy takes; 0 if TMA cannot be used
  ptx::TensorMap k_map, v_map;
  bool is_cp_async;  // 16-bit rows without TMA: consumers fence, so the producer need not wait
  bool has_q_map;
  ptx::TensorMap q_map;  // a box is a producer warp's 32 rows
};

// An operand of wgmma, as subtiles of 128 bytes a row, one after another. If it is Stored in fewer
// bytes, it lands in the last subtiles and is widened in place.
template <int kRows, int kColumns, class Stored, class Operand>
struct alignas(1024) OperandTile {
  static constexpr int kRowBytes = SmemTileSw128::kRowBytes;
  static constexpr int kStoredBytes = kColumns * sizeof(Stored);  // of a row
  static constexpr int kSubtiles = ceil_div(kColumns * int(sizeof(Operand)), kRowBytes);
  static constexpr int kLoadedSubtiles = ceil_div(kStoredBytes, kRowBytes);
  static constexpr bool kIsWidened = sizeof(Stored) < sizeof(Operand);
  static constexpr uint32_t kSubtileBytes = kRows * kRowBytes;
  static constexpr uint32_t kLandingOffset = (kSubtiles - kLoadedSubtiles) * kSubtileBytes;

  char bytes[kSubtiles * kSubtileBytes];

  AL_DEVICE uint32_t address() const { return ptx::shared_address(this); }
  AL_DEVICE Descriptor descriptor() const { return {address() >> 4 | kSubtileBytes >> 4 << 16}; }

  AL_DEVICE uint32_t landing(int row) const { return address() + kLandingOffset + row * kRowBytes; }

  // Where the `step`-th 32 bytes of each row start, which is what one wgmma takes.
  static AL_DEVICE constexpr uint32_t step_offset(int step) {
    return step / 4 * kSubtileBytes + step % 4 * 32;
  }
};

// One without tokens is the end.
struct ScaledItem : WorkItem {
  float score_scale, value_scale;
};

// The converter widens fp8 tiles. One instruction widens two values to fp16, where bf16 would take
// four:
//
//   queries  cache   Q K    P V
//   16-bit   16-bit  as is  as is
//   16-bit   fp8     fp16   fp16
//   fp8      fp8     fp8    fp16
//
// P V in fp8 would round P to 4 bits, lose what is below 2^-18 of the maximum, and sum a long
// context in Hopper's short fp8 accumulator.
template <class Policy>
struct Sm90PrefillShared {
  using X = typename Policy::Element;
  static constexpr bool kHasFp8 = Policy::Format::kHasFp8;
  static constexpr bool kHasFp8Queries = Policy::kFeatures & kFp8Queries;
  using Stored = std::conditional_t<kHasFp8, fp8, X>;
  using PvElement = std::conditional_t<kHasFp8, fp16, X>;
  using QkElement = std::conditional_t<kHasFp8Queries, fp8, PvElement>;

  static constexpr int kKeyDim = AL_KEY_DIM, kValueDim = AL_VALUE_DIM;
  static constexpr int kKeys = kValueDim > 128 ? 64 : 128, kItems = 4;
  static constexpr int kConsumers = 2, kProducerWarps = 4, kWarpKeys = kKeys / kProducerWarps;
  using Queries = OperandTile<SmemTileSw128::kRows, kKeyDim, QkElement, QkElement>;
  using Keys = OperandTile<kKeys, kKeyDim, Stored, QkElement>;
  using Values = OperandTile<kKeys, kValueDim, Stored, PvElement>;

  // A third stage hides the wait for widening, where it fits.
  static constexpr int kQueryStages = sizeof(Queries) > 16384 ? 1 : 2;
  static constexpr int kBytesForStages =
      kMaxSharedBytes - 2048 -
      kConsumers * (kQueryStages * sizeof(Queries) + sizeof(SmemTileSw128));
  static constexpr int kStages =
      kHasFp8 && 3 * (sizeof(Keys) + sizeof(Values)) <= kBytesForStages ? 3 : 2;

  struct TileBarriers : StageBarriers {
    Barrier landed[kProducerWarps];  // a warp's rows, if they are still to be widened
  };

  Queries queries[kQueryStages][kConsumers];
  Keys keys[kStages];
  Values values[kStages];
  SmemTileSw128 results[kConsumers];
  ScaledItem found[2];                      // among the producer's warps
  ScaledItem items[kConsumers][kItems];     // each comes with its queries
  uint32_t valid[kStages][kProducerWarps];  // a bit for each key
  alignas(4) bool needs_mask[kStages][kProducerWarps];
  StageBarriers queries_barriers[kQueryStages][kConsumers];
  TileBarriers keys_barriers[kStages], values_barriers[kStages];
  bool is_end[kStages][kProducerWarps];  // tells the converter that no tile came to this stage

  // Of the first operand that is widened. It also brings `is_end`.
  AL_DEVICE Barrier& first_landed(int stage, int warp) {
    return (Keys::kIsWidened ? keys_barriers : values_barriers)[stage].landed[warp];
  }

  // For the block's first kProducerWarps threads.
  AL_DEVICE void init_barriers() {
    const auto init = [](StageBarriers& barriers, int producers, int consumers) {
      barriers.full.init(producers);
      barriers.empty.init(consumers);
    };
    const int i = threadIdx.x;
    if (i < kConsumers) {
      for (auto& stage : queries_barriers) init(stage[i], 2, kWarpgroup);
    }
    if (i < kStages) init(keys_barriers[i], 4, 8), init(values_barriers[i], 4, 8);  // in warps
    for (int stage = 0; kHasFp8 && stage < kStages; ++stage) {
      keys_barriers[stage].landed[i].init(1), values_barriers[stage].landed[i].init(1);
      is_end[stage][i] = false;
    }
    ptx::fence_async_proxy();
  }

  // An item with no keys still has one tile, all hidden.
  static AL_DEVICE int key_tiles(const WorkItem& item) {
    return max(ceil_div(item.key_end - item.key_begin, kKeys), 1);
  }
};

}  // namespace aiter_like
