// The producer warps of Hopper's grouped product. One brings the weights, two the rows of `a`, and
// the fourth passes on what came by cp.async.
#pragma once

#include "experts/sm90/shared.h"

namespace aiter_like {

template <bool kIsScaled>
struct Sm90ProductProducer {
  using Params = Sm90ProductParams;
  using Shared = Sm90ProductShared;
  using Steps = Shared::Steps;
  static constexpr int kSlabs = Shared::kSlabs, kRowWarps = 2, kWarpBoxes = kSlabs / kRowWarps;
  static_assert(Shared::kBoxLines == kWaveSize);

  static AL_DEVICE void init_barriers(const Params& p, Shared& shared, int stage) {
    shared.copied[stage].init(kIsScaled * kSlabs + kRowWarps * kWaveSize);
    shared.barriers[stage].full.init(2 + kRowWarps * p.has_a_map);
    shared.barriers[stage].empty.init(StagedResults::kWaves);
  }

  // A wgmma may read what cp.async wrote only after a fence, which would hold a consumer up.
  static AL_DEVICE void fence_copies(const Params& p, Shared& shared) {
    Sm90ProductSchedule schedule(p);
    PipelineState<Shared::kStages> at;
    while (schedule.next(p).rows > 0) {
      AL_NO_UNROLL
      for (int left = Steps::count(p); left > 0; --left, at.advance()) {
        shared.copied[at.stage].wait(at.parity);
        ptx::fence_async_proxy();
        shared.barriers[at.stage].full.arrive_as_warp();
      }
    }
  }

  static AL_DEVICE void load_weights(const Params& p, Shared& shared) {
    Sm90ProductSchedule schedule(p);
    PipelineState<Shared::kStages> at;
    const int steps = Steps::count(p);
    for (ProductTile tile; (tile = schedule.next(p)).rows > 0;) {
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
          ptx::arrive_after_copies(shared.copied[at.stage].address());
        }
      }
    }
  }

  // A lane looks up one line of each of its warp's boxes, a tile ahead. Lines without a row keep
  // what they held, which reaches only results that are never written.
  static AL_DEVICE void load_rows(const Params& p, Shared& shared, int warp) {
    Sm90ProductSchedule schedule(p);
    PipelineState<Shared::kStages> at;
    const int steps = Steps::count(p), first_box = warp * kWarpBoxes;
    const auto box_row = [&](int i) { return p.is_sliced ? 0 : (first_box + i) * kWaveSize; };
    const auto look_up = [&](const ProductTile& tile) {
      return Array<int, kWarpBoxes>{tile.source(p, box_row(0) + lane_id()),
                                    tile.source(p, box_row(1) + lane_id())};
    };
    ProductTile next = schedule.next(p);
    auto next_sources = look_up(next);
    if (p.follows_product) wait_for_prior_grid();
    while (next.rows > 0) {
      const int first_row = next.first_row, rows = next.rows;
      const auto sources = next_sources;
      AL_NO_UNROLL
      for (int step = 0; step < steps; ++step, at.advance()) {
        const uint32_t full = shared.barriers[at.stage].full.address();
        const uint32_t lines = ptx::shared_address(&shared.stages[at.stage].a[warp]);
        shared.barriers[at.stage].empty.wait(at.parity ^ 1);
        constexpr int kBoxBytes = Shared::kBoxLines * Shared::kRowBytes;
        if (p.has_a_map && ptx::elect_one()) {
          const int boxes = (box_row(0) < rows) + (box_row(1) < rows);
          ptx::mbarrier_arrive_expecting(full, boxes * kBoxBytes);
          AL_UNROLL
          for (int i = 0; i < kWarpBoxes; ++i) {
            const int x = Steps::first_byte(p, step, first_box + i) / 2, y = first_row + box_row(i);
            if (i < boxes) ptx::tma_load(lines + i * kBoxBytes, p.a_map, full, x, y, 0);
          }
        }
        AL_UNROLL
        for (int i = 0; i < kWarpBoxes; ++i) {
          const int box = first_box + i;
          if (!p.has_a_map && box_row(i) < rows)
            gather(p, lines + i * kBoxBytes, sources[i], Steps::first_byte(p, step, box));
          if (kIsScaled && sources[i] >= 0) {
            float* const to = &shared.scales[at.stage].a[box * kWaveSize + lane_id()];
            ptx::copy_4_async(ptx::shared_address(to),
                              p.a_scale.at(sources[i], Steps::scale_block(p, step, box)));
          }
        }
        ptx::arrive_after_copies(shared.copied[at.stage].address());
        if (step == 0) next_sources = look_up(next = schedule.next(p));
      }
    }
  }

  // Eight lanes share a line.
  static AL_DEVICE void gather(const Params& p, uint32_t box, int my_source, int first_byte) {
    const int chunk = lane_id() % 8, byte = first_byte + chunk * 16;
    const bool exists = byte < p.row_bytes;
    const char* const column = p.a.data + (exists ? byte : 0);
    AL_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int line = 4 * i + lane_id() / 8, source = shuffle(my_source, line);
      if (source >= 0) {
        ptx::copy_16_async(box + SmemTileSw128::offset(line, chunk),
                           column + uint32_t(source) * p.a.byte_stride[0], exists);
      }
    }
  }
};

}  // namespace aiter_like
