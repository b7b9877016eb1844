// What the warps of Hopper's grouped product share.
//
// A thread that reads or writes any of it arrives for itself. compute-sanitizer cannot follow one
// lane that does so for its warp, and would report races.
#pragma once

#include <ptx/tma.h>
#include <ptx/words.h>

#include "kernels/experts/epilogue.h"
#include "sm90/pipeline.h"

namespace aiter_like {

struct Sm90ProductParams : ProductParams {
  ptx::TensorMap a_map, b_map;
  int prefetched_rows;  // of b
  bool has_a_map;       // otherwise the rows of `a` come by cp.async
};

struct Sm90ProductShared {
  static constexpr int kStages = 3, kSlabs = ProductParams::kSlabs;
  static constexpr int kLog2Lines = 7, kLines = 1 << kLog2Lines;
  static constexpr int kBoxLines = kLines / kSlabs;  // with sliced-K, each slab has its own
  static constexpr int kRowBytes = SmemTileSw128::kRowBytes;
  using Steps = ProductSteps<kRowBytes>;
  using Results = StagedResults<kLines>;

  // The scheduler is at most a tile ahead of the producers, they kStages ahead of the consumers,
  // and those two ahead of the epilogue. So an entry is out of use before the ring returns to it.
  static constexpr int kTiles = 8;
  static_assert(kTiles > kStages + 3);

  struct Stage {
    SmemTileSw128 b[kSlabs];
    SmemTileSw128 a[kLines / SmemTileSw128::kRows];
  };

  struct alignas(16) Scales {
    float a[kLines], b[kSlabs];
  };

  struct alignas(16) Work {
    ProductTile tile;
    int sources[kLines];  // the row of `a` for each line
    Barrier has_tile, has_sources;
  };

  Stage stages[kStages];
  Results results;
  Scales scales[kStages];
  Work work[kTiles];
  StageBarriers barriers[kStages], of_results;
  Barrier wants_tile;
};

// Calls `use` with each of the block's tiles, its work, and the parity of that one's barriers.
AL_DEVICE void for_each_tile(Sm90ProductShared& shared, auto use) {
  for (PipelineState<Sm90ProductShared::kTiles> at;; at.advance()) {
    const auto& work = shared.work[at.stage];
    work.has_tile.wait(at.parity);
    const ProductTile tile = move_words(work.tile, [](int word) { return uniform(word); });
    if (tile.rows == 0) return;
    use(tile, work, at.parity);
    sync_wave();
  }
}

}  // namespace aiter_like
