// The grouped product on Hopper: TMA and wgmma, for tiles of up to 128 rows and 256 columns.
//
// A persistent CTA has a producer warpgroup, two consumers, and one that writes a tile's results
// while they multiply the next. Bound by the weights' bytes up to some 200 rows an expert, and then
// by the tensor cores.
#pragma once

#include <algorithm>

#include "experts/sm90/consumer.h"
#include "experts/sm90/producer.h"
#include "kernels/activation/activation.h"

namespace aiter_like {

template <class W>
struct Sm90Product {
  using Params = Sm90ProductParams;
  using Shared = Sm90ProductShared;
  using Producer = Sm90ProductProducer<sizeof(W) == 1>;
  using Consumer = Sm90ProductConsumer<W>;
  static constexpr int kThreads = 4 * kWarpgroup, kRegisters = 65536 / kThreads;
  static constexpr int kConsumerWarps = 8, kEpilogueWarps = 4;
  static constexpr bool kStartsEarly = true;
  static constexpr int kPrefetchedPairs = 8, kPrefetchedBytes = 8 << 20;

  static void launch(const ProductParams& p, const Stream& stream) {
    Params params{p};
    params.b_map = ptx::tensor_map(stream.device, p.b.data, p.row_bytes / 2,
                                   {{p.columns, p.b.byte_stride[1], ProductParams::kSlabRows},
                                    {p.experts, p.b.byte_stride[0], 1}});
    const bool fills_boxes = !p.is_sliced || (!p.groups && p.a_rows > 8);
    params.has_a_map = !p.gather && fills_boxes && p.a.byte_stride[0];
    if (params.has_a_map) {
      params.a_map =
          ptx::tensor_map(stream.device, p.a.data, p.row_bytes / 2,
                          {{p.a_rows, p.a.byte_stride[0], Shared::kBoxLines}, {1, 0, 1}});
    }
    if (p.being_sorted.pairs)
      params.prefetched_rows =
          std::min(kPrefetchedBytes / p.row_bytes, kPrefetchedPairs * p.columns);
    const int tiles = p.tiles * p.column_tiles.divisor;
    launch_kernel<Sm90Product>({std::min(tiles, stream.compute_units)}, params, stream);
  }

  // Memory would be idle during the sort. So L2 is asked for some weights of the first few choices.
  static AL_DEVICE void prefetch_weights(const Params& p, int thread) {
    if (thread >= p.prefetched_rows) return;
    const int expert =
        p.being_sorted.local_expert(p.being_sorted.request(thread % kPrefetchedPairs));
    if (expert >= 0)
      ptx::prefetch_run_to_l2(p.b.at(expert, thread / kPrefetchedPairs), p.row_bytes);
  }

  // Each warp initialises a few, since that instruction serves one lane at a time.
  static AL_DEVICE void init_barriers(const Params& p, Shared& shared, int warp) {
    if (warp < Shared::kStages) {
      shared.barriers[warp].full.init(Producer::arrivals(p));
      shared.barriers[warp].empty.init(kConsumerWarps * Consumer::kReleases);
    } else if (warp == Shared::kStages) {
      shared.of_results.full.init(kConsumerWarps * kWaveSize);
      shared.of_results.empty.init(kEpilogueWarps * kWaveSize);
      shared.wants_tile.init(kWaveSize);
    } else if (warp == Shared::kStages + 1) {
      ptx::prefetch_tensor_map(p.b_map);
      if (p.has_a_map) ptx::prefetch_tensor_map(p.a_map);
    } else if (const int i = kThreads / kWaveSize - 1 - warp; i < Shared::kTiles) {
      shared.work[i].has_tile.init(1), shared.work[i].has_sources.init(kWaveSize);
    }
    ptx::fence_async_proxy();
  }

  static AL_DEVICE void write_results(const Params& p, Shared& shared, int warp) {
    uint32_t parity = 0;
    for_each_tile(shared, [&](const ProductTile& tile, auto&&...) {
      shared.of_results.full.wait(parity);
      shared.results.write<kEpilogueWarps>(p, tile, warp);
      ptx::mbarrier_arrive(shared.of_results.empty.address());
      parity ^= 1;
    });
  }

  // After another product only `a` has to be waited for, so the ring fills with weights meanwhile.
  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const int warp = uniform(wave_id());
    if (ptx::elect_one()) init_barriers(p, shared, warp);
    sync_block();
    if (warp >= 8) prefetch_weights(p, (lane_id() * 8 + warp - 8) * gridDim.x + blockIdx.x);
    if (!p.follows_product) wait_for_prior_grid();
    if (warp < 4) {
      set_registers<kRegisters, 40>();
      if (warp == 0) {
        Producer::schedule(p, shared);
      } else if (warp == 1) {
        Producer::load_weights(p, shared);
      } else {
        Producer::load_rows(p, shared, warp - 2);
      }
    } else if (warp < 8) {
      set_registers<kRegisters, 56>();
      write_results(p, shared, warp - 4);
    } else {
      set_registers<kRegisters, 208>();
      Consumer(p, shared, warp - 8).run();
    }
  }
};

// Between two products with sliced-K. It lets the second in at once, to fetch its weights.
struct Sm90ActivationBetweenProducts : GatedActivation<1> {
  static constexpr bool kStartsEarly = true;

  static AL_DEVICE void run(const ActivationParams& p) {
    ptx::griddep_launch_dependents();
    ptx::griddep_wait();
    GatedActivation::run(p);
  }
};

}  // namespace aiter_like
