// MLA on wgmma, for rows that lie anywhere and in any format (mla_roles.h has the roles).
//
// A fourth warpgroup loads (mla_loader.h), and the scorer keeps as much of the queries in
// registers as that leaves room for.
// fp8 is bound by the loader's instructions, and 16-bit rows by memory or, with several tiles of
// rows per request, by the time that a stage takes to go round.
#pragma once

#include "sm90/mla_loader.h"
#include "sm90/mla_roles.h"

namespace aiter_like {

template <class X, class Keys, bool kTakesCodes>
struct GatheredMLA {
  using Params = typename Keys::Params;
  using Stage = MLAStage;

  static constexpr int kThreads = 4 * kWarpgroup;
  static constexpr int kKeyStages = LoadedStages::kKeyStages,
                       kQueryStage = LoadedStages::kQueryStage;
  static constexpr bool kStartsEarly = true;
  static constexpr MLATile kTile{Stage::kRows, Stage::kRows, 1};  // BoxedMLA takes the same
  static constexpr int kRegisters = 128;                          // at launch
  static constexpr int kLoaderRegisters = kTakesCodes ? 128 : 56, kAccumulatorRegisters = 160;
  static constexpr int kScorerRegisters =
      4 * kRegisters - kLoaderRegisters - 2 * kAccumulatorRegisters;
  static constexpr int kHeldSteps = (kScorerRegisters - 64) / 4;

  struct Shared : LoadedStages {
    float normalize[Stage::kRows];
  };

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<GatheredMLA>({p.schedule.shape.blocks()}, p, stream);
  }

  static AL_DEVICE void score(const Params& p, Shared& shared) {
    Ring<kKeyStages> ring;
    uint32_t query_parity = 0;
    for_each_tile(p, [&](const Tile& tile, int item) {
      Weigher<X, Keys> weigher(p.requests, tile);
      shared.notes[kQueryStage].loaded.wait(query_parity);
      query_parity ^= 1;
      HeldRows<kHeldSteps> held;
      held.take(shared.stages[kQueryStage]);
      for (int left = key_tiles(tile); left-- > 0; ring.advance()) {
        Stage& stage = shared.stages[ring.stage];
        StageNotes& notes = shared.notes[ring.stage];
        notes.loaded.wait(ring.parity);
        const Span span;
        typename Weigher<X, Keys>::Scores scores;
        multiply_stages<X>(scores, shared.stages[kQueryStage], stage, row_width(p), held);
        if (left == 0) arrive(shared.freed[kQueryStage]);

        weigher.weigh(p, item, scores, stage, notes);
        if (left == 0) [[unlikely]]
          weigher.finish(p, item, shared.normalize);
        ptx::fence_async_proxy();
        arrive(notes.weighted);
        span.end(p.profiler, Profiler::kCompute, threadIdx.x == 2 * kWarpgroup);
      }
      ptx::sync_named<kNormalizeWasRead, 3 * kWarpgroup>();
    });
  }

  static AL_DEVICE void accumulate(const Params& p, Shared& shared, int half) {
    Ring<kKeyStages> ring;
    for_each_tile(p, [&](const Tile& tile, int item) {
      OutputHalf<X, 2> output;  // ptxas refuses the widest wgmma in a block of 512 threads
      for (int left = key_tiles(tile); left-- > 0; ring.advance()) {
        StageNotes& notes = shared.notes[ring.stage];
        notes.weighted.wait(ring.parity);
        output.add(half, shared.stages[ring.stage], notes, left == 0, shared.normalize);
        arrive(shared.freed[ring.stage]);
      }
      output.store(p, half, item);
    });
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    prefetch_first_reads<Keys>(p);
    shared.prepare(row_width(p), 2 * kWarpgroup);
    await_kernel_before();
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role == 3) {
      set_registers<kRegisters, kLoaderRegisters>();
      RowLoader<X, Keys, Stage::kRows, 1, kTakesCodes>(p, shared).run();
    } else if (role == 2) {
      set_registers<kRegisters, kScorerRegisters>();
      score(p, shared);
    } else {
      set_registers<kRegisters, kAccumulatorRegisters>();
      accumulate(p, shared, role);
    }
  }
};

}  // namespace aiter_like
