// The tiles of a grouped product, and which rows and terms a tile's stages hold.
#pragma once

#include "params/experts.h"
#include "platform.h"

namespace aiter_like {

// One without rows is past the last.
struct ProductTile {
  int expert, first_row, rows, column_tile;
  int is_alone;  // no other tile reads the same weights

  static AL_DEVICE RowGroup group_of(const ProductParams& p, int index) {
    const int tile = p.column_tiles.div(index);
    if (tile >= p.tiles) return {};
    if (p.groups) return p.groups[tile];
    const int first_tile = tile / RowGroup::kMostTiles * RowGroup::kMostTiles;
    const int first_row = first_tile << p.log2_tile_rows;
    const int rows = min(p.a_rows - first_row, RowGroup::kMostTiles << p.log2_tile_rows);
    return {0, first_row, rows, first_tile};
  }

  // A group's tiles go column by column.
  static AL_DEVICE ProductTile at(const ProductParams& p, int index) {
    const RowGroup group = group_of(p, index);
    const uint32_t tiles = max(group.rows - 1, 0) >> p.log2_tile_rows;
    const uint32_t nth = index - group.first_tile * p.column_tiles.divisor;
    const uint32_t column = nth / (tiles + 1);
    const int before = nth % (tiles + 1) << p.log2_tile_rows;
    return {group.expert, group.first_row + before, min(group.rows - before, 1 << p.log2_tile_rows),
            int(column), tiles == 0};
  }

  // The first row of b in a slab. For gating, two slabs are gate rows and two their up rows.
  AL_DEVICE int slab_row(const ProductParams& p, int slab) const {
    constexpr int kRows = ProductParams::kSlabRows;
    if (p.is_sliced) return column_tile * kRows;
    if (!p.is_gated || p.gating.is_interleaved) return (column_tile * 4 + slab) * kRows;
    return (column_tile * 2 + slab % 2) * kRows + slab / 2 * (p.columns / 2);
  }

  // Which row of `a` a row of the tile is. Those past its last repeat that.
  AL_DEVICE int source(const ProductParams& p, int row) const {
    row = first_row + min(row, rows - 1);
    return p.gather ? p.gather[row] : row;
  }

  // A slab's scales. Past the last row of b they are those of the last.
  AL_DEVICE const char* slab_scales(const ProductParams& p, int slab) const {
    return p.b_scale.at(expert, min(slab_row(p, slab), p.columns - 1) / kScaleBlock, 0);
  }
};

// The stages of a tile, for slabs that are kBytes wide.
template <int kBytes>
struct ProductSteps {
  static AL_DEVICE int count(const ProductParams& p) {
    const int runs = ceil_div(p.row_bytes, kBytes);
    return p.is_sliced ? ceil_div(runs, ProductParams::kSlabs) : runs;
  }

  static AL_DEVICE int first_byte(const ProductParams& p, int step, int slab) {
    return (p.is_sliced ? step * ProductParams::kSlabs + slab : step) * kBytes;
  }

  // Terms past the end are zeros, under the last scale.
  static AL_DEVICE uint32_t scale_block(const ProductParams& p, int step, int slab) {
    return uint32_t(min(first_byte(p, step, slab), p.row_bytes - 1)) / kScaleBlock;
  }
};

}  // namespace aiter_like
