// What the warps of Hopper's grouped product share.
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
  static constexpr int kStages = 4, kSlabs = ProductParams::kSlabs;
  static constexpr int kLog2Lines = 7, kLines = 1 << kLog2Lines;
  static constexpr int kBoxLines = kLines / kSlabs;  // with sliced-K, each slab has its own
  static constexpr int kRowBytes = SmemTileSw128::kRowBytes;
  using Steps = ProductSteps<kRowBytes>;

  struct Stage {
    SmemTileSw128 b[kSlabs];
    SmemTileSw128 a[kLines / SmemTileSw128::kRows];
  };

  struct alignas(16) Scales {
    float a[kLines], b[kSlabs];
  };

  Stage stages[kStages];
  StagedResults results;
  Scales scales[kStages];
  StageBarriers barriers[kStages];
  Barrier copied[kStages];  // a stage's cp.async copies have landed
};

// A block's tiles in turn. Every warp follows them for itself, with one load ahead.
class Sm90ProductSchedule {
 public:
  AL_DEVICE explicit Sm90ProductSchedule(const ProductParams& p)
      : index_(blockIdx.x), group_(ProductTile::group_of(p, index_)) {}

  AL_DEVICE ProductTile next(const ProductParams& p) {
    const RowGroup group = move_words(group_, [](int word) { return uniform(word); });
    const ProductTile tile = ProductTile::of(p, index_, group);
    group_ = ProductTile::group_of(p, index_ += gridDim.x);
    return tile;
  }

 private:
  int index_;
  RowGroup group_;
};

}  // namespace aiter_like
