// The producer warps of Hopper's grouped product. One finds the tiles, one brings their weights,
// and two the rows of `a`.
#pragma once

#include "experts/sm90/shared.h"

namespace aiter_like {

template <bool kIsScaled>
struct Sm90ProductProducer {
  using Params = Sm90ProductParams;
  using Shared = Sm90ProductShared;
  using Steps = Shared::Steps;
  static constexpr int kSlabs = Shared::kSlabs, kRowWarps = 2, kWarpBoxes = kSlabs / kRowWarps;
  static constexpr int kBoxBytes = Shared::kBoxLines * Shared::kRowBytes;
  static_assert(Shared::kBoxLines == kWaveSize);

  // A tile is claimed this many stages before it is needed: late, so that blocks end together.
  static constexpr int kClaimAhead = 4;

  // That complete a stage.
  static AL_DEVICE int arrivals(const Params& p) {
    return 1 + kIsScaled * kSlabs + kRowWarps * (kWaveSize + p.has_a_map);
  }

  // Lines past the tile's rows repeat the last, and their results are never written.
  static AL_DEVICE void schedule(const Params& p, Shared& shared) {
    PipelineState<Shared::kTiles> at;
    for (int index = blockIdx.x, parity = 0;; at.advance(), parity ^= 1) {
      Shared::Work& work = shared.work[at.stage];
      const ProductTile tile = ProductTile::at(p, index);
      if (lane_id() == 0) work.tile = tile;
      work.has_tile.arrive_as_warp();
      if (tile.rows == 0) return;
      Array<int, kSlabs> sources;
      AL_UNROLL
      for (int box = 0; box < kSlabs; ++box)
        sources[box] = tile.source(p, (p.is_sliced ? 0 : box * kWaveSize) + lane_id());
      AL_UNROLL
      for (int box = 0; box < kSlabs; ++box)
        work.sources[box * kWaveSize + lane_id()] = sources[box];
      ptx::mbarrier_arrive(work.has_sources.address());
      shared.wants_tile.wait(parity);
      if (p.claimed_tiles && lane_id() == 0) index = atomicAdd(p.claimed_tiles, 1);
      index = uniform(index) + gridDim.x;
    }
  }

  static AL_DEVICE void load_weights(const Params& p, Shared& shared) {
    PipelineState<Shared::kStages> at;
    const int steps = Steps::count(p);
    for_each_tile(shared, [&](const ProductTile& tile, auto&&...) {
      const char* const scales = tile.slab_scales(p, lane_id() % kSlabs);
      AL_NO_UNROLL
      for (int step = 0; step < steps; ++step, at.advance()) {
        const uint32_t full = shared.barriers[at.stage].full.address();
        shared.barriers[at.stage].empty.wait(at.parity ^ 1);
        if (ptx::elect_one()) {
          ptx::mbarrier_arrive_expecting(full, kSlabs * SmemTileSw128::kBytes);
          AL_UNROLL
          for (int slab = 0; slab < kSlabs; ++slab) {
            const uint32_t to = ptx::shared_address(&shared.stages[at.stage].b[slab]);
            const int x = Steps::first_byte(p, step, slab) / 2, y = tile.slab_row(p, slab);
            tile.is_alone ? ptx::tma_load_once(to, p.b_map, full, x, y, tile.expert)
                          : ptx::tma_load(to, p.b_map, full, x, y, tile.expert);
          }
        }
        if (kIsScaled && lane_id() < kSlabs) {
          const uint32_t block = Steps::scale_block(p, step, lane_id());
          ptx::copy_4_async(ptx::shared_address(&shared.scales[at.stage].b[lane_id()]),
                            scales + block * p.b_scale.byte_stride[2]);
          ptx::arrive_after_copies(full);
        }
        ptx::mbarrier_arrive(shared.wants_tile.address(), step == max(steps - kClaimAhead, 0));
      }
    });
  }

  // A warp has two boxes of 32 lines.
  static AL_DEVICE void load_rows(const Params& p, Shared& shared, int warp) {
    PipelineState<Shared::kStages> at;
    const int first_box = warp * kWarpBoxes;
    if (p.follows_product) wait_for_prior_grid();
    for_each_tile(shared, [&](const ProductTile& tile, const Shared::Work& work, uint32_t parity) {
      const int first_row = p.is_sliced ? 0 : first_box * kWaveSize, rows = tile.rows - first_row;
      const int boxes = p.is_sliced ? kWarpBoxes : (rows > 0) + (rows > kWaveSize);
      const int* const sources = &work.sources[first_box * kWaveSize];
      work.has_sources.wait(parity);
      const auto fill_stages = [&](auto copy) {
        const Array<int, kWarpBoxes> mine{sources[lane_id()], sources[kWaveSize + lane_id()]};
        AL_NO_UNROLL
        for (int step = 0; step < Steps::count(p); ++step, at.advance()) {
          const uint32_t full = shared.barriers[at.stage].full.address();
          Array<const char*, kWarpBoxes> scales;
          AL_UNROLL
          for (int i = 0; i < kWarpBoxes; ++i)
            scales[i] = p.a_scale.at(mine[i], Steps::scale_block(p, step, first_box + i));
          shared.barriers[at.stage].empty.wait(at.parity ^ 1);
          copy(ptx::shared_address(&shared.stages[at.stage].a[warp]), full, step);
          AL_UNROLL
          for (int i = 0; i < kWarpBoxes * kIsScaled; ++i) {
            float* const to = &shared.scales[at.stage].a[(first_box + i) * kWaveSize + lane_id()];
            if (i < boxes) ptx::copy_4_async(ptx::shared_address(to), scales[i]);
          }
          ptx::arrive_after_copies(full);
        }
      };
      if (p.has_a_map) {
        return fill_stages([&](uint32_t lines, uint32_t full, int step) {
          if (!ptx::elect_one()) return;
          ptx::mbarrier_arrive_expecting(full, boxes * kBoxBytes);
          AL_UNROLL
          for (int i = 0; i < kWarpBoxes; ++i) {
            const int x = Steps::first_byte(p, step, first_box + i) / 2;
            const int y = tile.first_row + (p.is_sliced ? 0 : first_row + i * kWaveSize);
            if (i < boxes) ptx::tma_load(lines + i * kBoxBytes, p.a_map, full, x, y, 0);
          }
        });
      }
      Array<Offsets, kWarpBoxes> offsets;
      AL_UNROLL
      for (int i = 0; i < 8 * kWarpBoxes; ++i)
        offsets[i / 8][i % 8] =
            uint32_t(sources[4 * i + lane_id() / 8]) * uint32_t(p.a.byte_stride[0] / 16);
      fill_stages([&](uint32_t lines, uint32_t, int step) {
        AL_UNROLL
        for (int i = 0; i < kWarpBoxes; ++i) {
          if (i < boxes)
            gather(p, lines + i * kBoxBytes, offsets[i], rows,
                   Steps::first_byte(p, step, first_box + i));
        }
      });
    });
  }

  // Eight lanes share a line. A lookup or a branch for each copy would make this the slowest part
  // of a stage.
  using Offsets = Array<uint32_t, 8>;  // of a lane's rows, in units of 16 bytes
  static AL_DEVICE void gather(const Params& p, uint32_t box, const Offsets& offsets, int rows,
                               int first_byte) {
    const int chunk = lane_id() % 8, byte = first_byte + chunk * 16;
    const bool exists = byte < p.row_bytes;
    const Halves* const column =
        reinterpret_cast<const Halves*>(p.a.data + uint32_t(exists ? byte : 0));
    const uint32_t to = box + SmemTileSw128::offset(lane_id() / 8, chunk);
    AL_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i == 2 && rows <= 8) break;
      ptx::copy_16_async((to ^ i % 2 * 64) + 4 * i * Shared::kRowBytes, column + offsets[i],
                         exists);
    }
  }
};

}  // namespace aiter_like
