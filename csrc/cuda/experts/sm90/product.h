// The grouped product on Hopper: TMA and wgmma, for tiles of up to 128 rows and 256 columns.
//
// A persistent CTA has four producer warps and two consumer warpgroups, joined by a ring of four
// stages. Bound by the weights' bytes up to some 200 rows an expert, and then by the tensor cores.
#pragma once

#include <algorithm>

#include "experts/sm90/consumer.h"
#include "experts/sm90/producer.h"

namespace aiter_like {

template <class W>
struct Sm90Product {
  using Params = Sm90ProductParams;
  using Shared = Sm90ProductShared;
  using Producer = Sm90ProductProducer<sizeof(W) == 1>;
  static constexpr int kThreads = 3 * kWarpgroup, kRegisters = 65536 / kThreads / 8 * 8;
  static constexpr bool kStartsEarly = true;
  static constexpr int kPrefetchedPairs = 8, kPrefetchedBytes = 8 << 20;

  static void launch(const ProductParams& p, const Stream& stream) {
    Params params{p};
    params.b_map = ptx::tensor_map(stream.device, p.b.data, p.row_bytes / 2,
                                   {{p.columns, p.b.byte_stride[1], ProductParams::kSlabRows},
                                    {p.experts, p.b.byte_stride[0], 1}});
    params.has_a_map = !p.gather && !p.is_sliced && p.a.byte_stride[0];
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

  // After another product only `a` has to be waited for, so the ring fills with weights meanwhile.
  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const int warp = uniform(wave_id());
    if (warp < Shared::kStages && ptx::elect_one()) {
      if (warp == 0) ptx::prefetch_tensor_map(p.b_map);
      if (warp == 1 && p.has_a_map) ptx::prefetch_tensor_map(p.a_map);
      Producer::init_barriers(p, shared, warp);
      ptx::fence_async_proxy();
    }
    sync_block();
    if (warp >= 4) prefetch_weights(p, (lane_id() * 8 + warp - 4) * gridDim.x + blockIdx.x);
    if (!p.follows_product) wait_for_prior_grid();
    if (warp < 4) {
      set_registers<kRegisters, 56>();
      if (warp == 0) {
        Producer::load_weights(p, shared);
      } else if (warp <= Producer::kRowWarps) {
        Producer::load_rows(p, shared, warp - 1);
      } else {
        Producer::fence_copies(p, shared);
      }
    } else {
      set_registers<kRegisters, 224>();
      Sm90ProductConsumer<W>(p, shared, warp - 4).run();
    }
  }
};

}  // namespace aiter_like
