// Finds the state at the start of each later segment of a prompt. The scan of the segment before
// has left an affine map there: a state S becomes S M + N. Rows never meet, so a block has a few of
// one head, and takes them through all the maps in fp32.
#pragma once

#include "kernels/common/packed.h"
#include "params/deltanet.h"
#include "platform.h"

namespace aiter_like {

struct JoinSegments {
  // A thread has 4 columns. It multiplies one part of M, and then adds up the parts of one row.
  static constexpr int kRows = 8, kParts = kRows, kDepth = kMaxKeyDim / kParts;
  static constexpr int kLanes = kMaxKeyDim / 4, kThreads = kParts * kLanes;

  using Map = Array<Floats<4>, kDepth>;  // a thread's part

  struct Shared {
    alignas(16) float state[kRows][kMaxKeyDim], products[kParts][kRows][kMaxKeyDim];
  };

  static AL_DEVICE void run(const DeltaRuleParams& p, Shared& shared) {
    const ChunkPlan::Counts counts = *p.plan.counts;
    const Prompt* const segments = p.plan.prompts + counts.prompts;
    const int head = blockIdx.y, part = threadIdx.x / kLanes, column = threadIdx.x % kLanes * 4;
    Map map{}, next{};
    for (int i = 0; i < counts.later_segments; ++i, map = next) {
      float* const mine = p.segment_start(i, head, blockIdx.x * kRows + part) + column;
      Floats<4> state = widen(load<4>(mine));
      const bool follows = i > 0 && segments[i - 1].next == i;
      if (i + 1 < counts.later_segments) next = read_map(p, i + 1, head, part, column);
      if (follows) {
        multiply(map, part, column, shared);
        sync_block();
        AL_UNROLL
        for (int j = 0; j < kParts; ++j)
          state = state + widen(load<4>(&shared.products[j][part][column]));
        store(mine, narrow<float>(state));
      }
      store(&shared.state[part][column], narrow<float>(state));
      sync_block();
    }
  }

  // Only a segment that follows another has one, but there is room for it all the same.
  static AL_DEVICE Map read_map(const DeltaRuleParams& p, int segment, int head, int part,
                                int column) {
    const float* const map = p.segment_start(segment, head, p.value_tiles() * kStateRows) + column;
    Map rows;
    AL_UNROLL
    for (int k = 0; k < kDepth; ++k)
      rows[k] = widen(load<4>(map + (part * kDepth + k) * kMaxKeyDim));
    return rows;
  }

  static AL_DEVICE void multiply(const Map& rows, int part, int column, Shared& shared) {
    AL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto factors = widen(load<kDepth>(&shared.state[r][part * kDepth]));
      Floats<4> sum{};
      AL_UNROLL
      for (int e = 0; e < 4 * kDepth; ++e)
        sum[e % 4] = fmaf(factors[e / 4], rows[e / 4][e % 4], sum[e % 4]);
      store(&shared.products[part][r][column], narrow<float>(sum));
    }
  }

  static void launch(const DeltaRuleParams& p, const Stream& stream) {
    launch_kernel<JoinSegments>({p.value_dim / kRows, p.value_heads.divisor}, p, stream);
  }
};

}  // namespace aiter_like
