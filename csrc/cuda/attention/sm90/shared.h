// The parameters and shared memory of Hopper's prefill.
#pragma once

#include <ptx/tma.h>

#include "kernels/attention/common/policy.h"
#include "params/attention.h"
#include "sm90/pipeline.h"

namespace aiter_like {

// How the rows of queries, keys or values reach shared memory.
struct RowSource {
  ptx::TensorMap map;
  int box_rows;  // that one copy takes; 0 if TMA cannot be used
  int chunks;    // of 16 bytes in a row. The rest of a tile's row is zeros
};

struct Sm90PrefillParams : AttentionParams {
  RowSource queries, keys, values;
  float inverse_cap;
  bool has_aligned_bias;  // whose rows start at multiples of 16 bytes
  bool has_only_bias;     // of 16 bits, with no cap or ALiBi
};

// An operand of wgmma, as subtiles of 128 bytes a row, one after another. If it is Stored in fewer
// bytes, it lands in the last subtiles and is widened in place.
template <int kRowsOfTile, int kColumns, class Stored, class Operand>
struct alignas(1024) OperandTile {
  static constexpr int kRows = kRowsOfTile, kRowBytes = SmemTileSw128::kRowBytes;
  static constexpr int kSubtiles = ceil_div(kColumns * int(sizeof(Operand)), kRowBytes);
  static constexpr int kLoadedSubtiles = ceil_div(kColumns * int(sizeof(Stored)), kRowBytes);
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
  bool is_early;  // taking the next at once cannot unbalance the schedule
};

// A tile's rows go in blocks of 32, which is a row for each lane and a bit for each in a word.
constexpr int kBlockRows = kWaveSize;

// What the consumers are told of a tile of keys.
struct alignas(8) KeyTile {
  enum : uint32_t {
    kIsCut = 1 << 0,      // by a row's range, or by keys that do not exist
    kIsPartial = 1 << 1,  // by a list's bits
    kNeedsMask = kIsCut | kIsPartial,
    kIsModified = 1 << 2,    // by a soft cap or a bias
    kIsLast = 1 << 3,        // of its item
    kWantsItem = 1 << 4,     // once it is on its way, it is time to find the next item
    kIsEnd = 1 << 5,         // there is no tile
    kIsFollowed = 1 << 6,    // by the keys just before its own, whose bias may be copied meanwhile
    kFollows = 1 << 7,       // such a tile
    kIsOnlyBiased = 1 << 8,  // it follows, and a 16-bit bias is all that changes its scores
  };

  struct Block {
    int first_key;
    uint32_t valid;  // a bit for each key that exists
  };

  static constexpr int kReaders = 4;  // of a consumer's warp: a lane for each block

  uint32_t flags;
  int at;  // within the item's range
  Block blocks[kReaders];
};

// Only lanes that release a stage read its metadata, which racecheck can follow.
AL_DEVICE uint32_t read_metadata(const void* word) {
  return uniform(lane_id() == 0 ? *static_cast<const int*>(word) : 0);
}

// A tile that the converter works on has landed before it is full.
struct TileBarriers : StageBarriers {
  Barrier landed;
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
template <class Policy, int kKeyWidth, int kValueWidth>
struct Sm90PrefillShared {
  using X = typename Policy::Element;
  static constexpr bool kHasFp8 = Policy::Format::kHasFp8;
  static constexpr bool kHasFp8Queries = Policy::kFeatures & kFp8Queries;
  using Stored = std::conditional_t<kHasFp8, fp8, X>;
  using PvElement = std::conditional_t<kHasFp8, fp16, X>;
  using QkElement = std::conditional_t<kHasFp8Queries, fp8, PvElement>;
  static constexpr bool kConvertsQueries =
      std::is_same_v<X, bf16> && std::is_same_v<QkElement, fp16>;

  // A consumer has registers for 256 columns. With more, the two share their rows.
  static constexpr int kConsumers = 2, kQueryTiles = kValueWidth > 256 ? 1 : kConsumers;
  // Masks and biases that come as tensors take shared memory from queries and keys.
  static constexpr bool kHasOptions = Policy::kFeatures & (kCustomMask | kBias);
  // Beside a converter, the widest outputs leave few registers for options.
  static constexpr bool kLacksRegisters = kHasOptions && kHasFp8 && kValueWidth == 256;
  static constexpr int kWidest = kHasOptions ? kKeyWidth : kValueWidth;
  static constexpr int kKeys = kWidest > 256 ? 32 : kWidest > 128 ? 64 : 128;
  static constexpr int kBlocks = kKeys / kBlockRows;
  using Queries = OperandTile<SmemTileSw128::kRows, kKeyWidth, QkElement, QkElement>;
  using Keys = OperandTile<kKeys, kKeyWidth, Stored, QkElement>;
  using Values = OperandTile<kKeys, kValueWidth, Stored, PvElement>;

  // NVFP4 lands where fp8 does. A word has the scales of one row of a subtile. The stages of keys
  // come first.
  static constexpr bool kHasNvfp4 = Policy::kFeatures & kNvfp4Rows;
  using Scales = uint32_t[Keys::kSubtiles][kKeys];

  // With TMA, only the first row of each box has its place, unless some key does not exist.
  struct LocatedTile : KeyTile {
    int kv_head;
    RowIndex places[kKeys];
  };

  struct RowOptions {
    typename Policy::Mask::Range range;
    uint32_t words;  // where its bits start in the lists
    float slope;     // of ALiBi
    const char* bias;
  };

  // A consumer's warp has this for its results on their way out, and a bias on its way in.
  static constexpr int kBiasPitch = kBlockRows + 8;  // elements
  struct alignas(128) Staging {
    char bytes[16 * (kHasOptions ? std::max(kBlocks, 2) * kBiasPitch * 2 : 128)];
  };

  // Keys and values are a ring each, and so are the consumers' tiles of queries. Values are
  // released later than keys and needed sooner, so if they can have a third stage,
  // queries give up a fourth.
  static constexpr int kItemsOfQueries = sizeof(Queries) > (kHasOptions ? 8192 : 16384) ? 1 : 2;
  static constexpr int kOptionStages = kHasOptions ? kItemsOfQueries + 1 : 1;
  using ItemOptions = RowOptions[kHasOptions ? kQueryTiles * Queries::kRows : 1];
  static constexpr int kSmallBytes = 3072;  // what the rest takes, with two located tiles
  static constexpr int kFreeBytes = kMaxSharedBytes - kSmallBytes -
                                    4 * kConsumers * sizeof(Staging) -
                                    kItemsOfQueries * kQueryTiles * sizeof(Queries) -
                                    kHasOptions * kOptionStages * sizeof(ItemOptions);
  static constexpr int kStageBytes = sizeof(Keys) + sizeof(Values) + 2 * kHasNvfp4 * sizeof(Scales);
  static constexpr int kKeyStages = std::min(kFreeBytes / kStageBytes, 4);
  static constexpr int kSpareBytes = kFreeBytes - kKeyStages * kStageBytes;
  static constexpr bool kHasMoreValues =
      kKeyStages == 2 && kItemsOfQueries == 2 && kSpareBytes + sizeof(Queries) >= sizeof(Values);
  static constexpr int kValueStages = kKeyStages + kHasMoreValues;
  static constexpr int kQueryStages = kItemsOfQueries * kQueryTiles - kHasMoreValues;
  static constexpr int kLocatedTiles = !kHasMoreValues && kSpareBytes >= 4096 ? 4 : 2;
  // An item is found while the consumers may still be storing the results of the fourth before it.
  static constexpr int kItems = 5;

  Queries queries[kQueryStages];
  Keys keys[kKeyStages];
  Values values[kValueStages];
  Staging staging[4 * kConsumers];
  ItemOptions options[kOptionStages];
  ScaledItem items[kItems + kHasOptions];  // the last is what the latest is a segment of
  [[no_unique_address]] std::conditional_t<kHasNvfp4, Scales[kKeyStages + kValueStages],
                                           std::false_type> scales;
  LocatedTile located[kLocatedTiles];
  KeyTile key_tiles[kKeyStages];
  uint32_t value_flags[kValueStages];
  int8_t query_exponents[kQueryStages][Queries::kRows];  // undo a row's conversion
  Barrier item_wanted, item_found;
  StageBarriers located_barriers[kLocatedTiles];
  TileBarriers queries_barriers[kQueryStages], keys_barriers[kKeyStages],
      values_barriers[kValueStages];

  // Rows of an odd number of chunks, as heads of 72 are, start mid-sector in every other head, and
  // TMA then asks more of L2. So those land a chunk further right, after zeros. Queries
  // move with the keys, and results with the values. Returns by how many chunks.
  static AL_DEVICE int skew(const Strided<3>& cache, const RowSource& source, int kv_head) {
    if (kKeyWidth % SmemTileSw128::kColumns == 0) return 0;
    return source.chunks & uintptr_t(cache.at(0, 0, kv_head)) / 16 & 1;
  }

  // For the block's first four threads.
  AL_DEVICE void init_barriers() {
    // The converter's threads, and those that share queries, arrive one by one, which racecheck can
    // follow.
    const auto init = [](TileBarriers& barriers, int each_warp, bool is_converted, int consumers) {
      if (is_converted) barriers.landed.init(each_warp);
      barriers.full.init(is_converted ? kWarpgroup : each_warp);
      barriers.empty.init(consumers);
    };
    const int i = threadIdx.x;
    if (i == 0) item_wanted.init(1), item_found.init(1);
    if (i < kLocatedTiles)
      located_barriers[i].full.init(kWaveSize), located_barriers[i].empty.init(2 * kWaveSize);
    if (i < kQueryStages)
      init(queries_barriers[i], kWaveSize, kConvertsQueries, kConsumers / kQueryTiles * kWarpgroup);
    if (i < kKeyStages)
      init(keys_barriers[i], 1, Keys::kIsWidened, 4 * kConsumers * KeyTile::kReaders);
    if (i < kValueStages) init(values_barriers[i], 1, Values::kIsWidened, 4 * kConsumers);
    ptx::fence_async_proxy();
  }
};

}  // namespace aiter_like
