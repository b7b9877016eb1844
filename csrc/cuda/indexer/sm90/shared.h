// What the warps of Hopper's indexer share.
//
// A thread that reads or writes any of it arrives for itself. compute-sanitizer cannot follow one
// lane that does so for its warp, and would report races.
#pragma once

#include <ptx/tma.h>
#include <ptx/words.h>

#include "kernels/attention/indexer/tiles.h"
#include "sm90/pipeline.h"

namespace aiter_like {

struct Sm90IndexerParams : IndexerParams {
  ptx::TensorMap k_map;      // for fp8 keys
  ptx::TensorMap q_maps[3];  // for a wgmma of 1, 2 and 4 tokens
  int most_wgmma_tokens;
  int log2_box_rows;  // a box of keys lies in one page
  int tiles, tiles_per_thread;
  FastDiv request_pages;
  uint32_t page_bytes;
  int block_pages, prefetched_pages;  // of each CTA, if all requests are full
};

template <int kHeads>
struct Sm90IndexerShared {
  static constexpr int kConsumers = 2, kProducers = 2;  // warpgroups, and warps
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
  static constexpr int kKeys = SmemTileSw128::kRows, kStages = 10, kItems = 2;

  // A wgmma has 64 to 256 columns, which are the heads of this many tokens.
  static constexpr int kFewestTokens = kHeads < 64 ? 2 : 1, kMostTokens = kHeads > 64 ? 2 : 4;
  static constexpr int kTileTokens = kConsumers * kMostTokens;

  static AL_HOST_DEVICE constexpr int wgmma_tokens(int tokens) {
    return tokens > 2 ? kMostTokens : tokens == 2 ? 2 : kFewestTokens;
  }

  // Whether MXFP4 keys are left for the consumers to widen, in a tile of this many tokens.
  static AL_DEVICE bool consumers_widen(int tokens) { return wgmma_tokens(tokens) < kMostTokens; }

  // A tile's tokens against some of their keys. One without stages is the last.
  struct alignas(16) WorkItem {
    int request, first_token, tokens;
    int first_key, stages, keys_end;
    int is_only_tile;  // of its request
  };

  // An item is published before the rest has been loaded.
  struct Work {
    WorkItem item;
    alignas(16) float weights[kTileTokens][kHeads];
    VisibleKeys visible[kTileTokens];
    Barrier published, full, empty;
  };

  struct PricedTile {
    TokenTile<kTileTokens> tile;
    int index, cost;
  };

  SmemTileSw128 keys[kStages];
  SmemTileSw128 queries[kItems][kConsumers][kMostTokens * kHeads / SmemTileSw128::kRows];
  Work work[kItems];
  float scales[kStages][kKeys];
  uint32_t boxes_found[kStages];  // a bit for each box whose page exists
  StageBarriers key_barriers[kStages];
  int wave_costs[kThreads / kWaveSize];
  PricedTile first;  // this CTA's first tile, or one shortly before it
  int cost_before;   // of the tiles before that
};

}  // namespace aiter_like
