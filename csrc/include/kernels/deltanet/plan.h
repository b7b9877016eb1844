// Lists a batch's prompts and their chunks, so that no later block is spent on a decode. Each 256
// requests are ordered longest first, which lets the short prompts fill the gaps at the end. A
// prompt that would leave most of the GPU idle is cut into segments.
#pragma once

#include "kernels/common/reduce.h"
#include "kernels/common/scan.h"
#include "requests.h"

namespace aiter_like {

struct PlanChunks {
  static constexpr int kThreads = 256;

  struct Params {
    StateBatch requests;
    ChunkPlan plan;
    int most_recurrent;
    int heads, compute_units;
    float fused_slack;  // one pass is quicker if no block has more than this times the mean work
  };

  struct Shared {
    int tokens[kThreads], first_token[kThreads], first_chunk[kThreads];
    int most_work[kThreads / kWaveSize], sums[kThreads / kWaveSize];
  };

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const int thread = threadIdx.x;
    int prompts = 0, most_work = 0;  // chunks, of the busiest block of one pass
    int64_t chunks = 0;
    for (int base = 0; base < p.requests.batch; base += kThreads) {
      const int count = min(kThreads, p.requests.batch - base);
      StateRequest request{.slot = -1};
      if (thread < count) request = StateRequest::read(p.requests, base + thread);
      const int tokens = request.is_prompt(p.most_recurrent) ? request.tokens : 0;
      shared.tokens[thread] = tokens;
      sync_block();

      int rank = prompts;
      int64_t first_chunk = chunks;
      for (int i = 0; i < count; ++i) {
        const int other = shared.tokens[i], its_chunks = ceil_div(other, kChunkTokens);
        if (other > tokens || (other == tokens && i < thread)) ++rank, first_chunk += its_chunks;
        prompts += other > 0, chunks += its_chunks;
      }
      // Only requests that overlap need more room, and reading those has reported a fault.
      if (prompts > p.plan.max_prompts || chunks > p.plan.max_chunks) {
        prompts = chunks = 0;
        break;
      }
      // Some block gets `rounds` heads of this prompt or of longer ones.
      const int rounds = ceil_div(uint32_t(rank + 1) * p.heads, p.compute_units);
      most_work = max(most_work, rounds * ceil_div(tokens, kChunkTokens));
      if (tokens) {
        p.plan.prompts[rank] = {base + thread,
                                request.first_token,
                                tokens,
                                int(first_chunk),
                                request.slot,
                                request.has_state,
                                0,
                                ceil_div(tokens, kChunkTokens),
                                -1};
      }
      shared.first_token[thread] = request.first_token, shared.first_chunk[thread] = first_chunk;
      sync_block();

      for (int i = wave_id(); i < count; i += kThreads / kWaveSize) {
        for (int c = lane_id(); c < ceil_div(shared.tokens[i], kChunkTokens); c += kWaveSize) {
          p.plan.chunks[shared.first_chunk[i] + c] = {
              shared.first_token[i] + c * kChunkTokens,
              min(kChunkTokens, shared.tokens[i] - c * kChunkTokens)};
        }
      }
      sync_block();
    }
    most_work = block_reduce(most_work, Max{}, shared.most_work);
    const bool is_fused = float(most_work) * p.compute_units < p.fused_slack * chunks * p.heads;
    const bool may_cut = p.plan.max_later_segments && !is_fused && prompts <= kThreads;
    const int later = may_cut ? cut_segments(p.plan, prompts, chunks, most_work, shared) : 0;
    if (thread == 0) *p.plan.counts = {prompts, int(chunks), later, 0, is_fused};
  }

  // Segments take two scans and a join. Returns how many later ones there are, if that is quicker
  // than one scan of `most_work` chunks.
  static AL_DEVICE int cut_segments(const ChunkPlan& plan, int prompts, int chunks, int most_work,
                                    Shared& shared) {
    constexpr int kShortest = 8, kCostOfScan = 10, kCostOfJoin = 3;  // in chunks
    const int longest = max(ceil_div(chunks, plan.max_later_segments + 1), kShortest);
    Prompt segment = int(threadIdx.x) < prompts ? plan.prompts[threadIdx.x] : Prompt{.end = 1};
    const int whole = segment.end, length = ceil_div(whole, ceil_div(whole, longest));
    const auto [first, later] = block_prefix_sum(ceil_div(whole, length) - 1, shared.sums);
    const int work = 2 * block_reduce(length, Max{}, shared.most_work);
    if (work + kCostOfScan + kCostOfJoin * later >= most_work) return 0;
    for (int i = 0; i * length < whole && length < whole; ++i) {
      segment.begin = i * length, segment.end = min(segment.begin + length, whole);
      segment.next = segment.end < whole ? first + i : -1;
      plan.prompts[i ? prompts + first + i - 1 : threadIdx.x] = segment;
    }
    return later;
  }
};

// For a whole wave, which can then keep it in uniform registers.
AL_DEVICE Prompt read_prompt(const ChunkPlan& plan, int index) {
  return move_words(plan.prompts[index], [](int word) { return uniform(word); });
}

// The number of the next item that no block has taken.
AL_DEVICE int take_item(const ChunkPlan& plan) {
  return gridDim.x + atomicAdd(&plan.counts->taken, 1);
}

// The same for all threads of a block.
AL_DEVICE int take_item(const ChunkPlan& plan, int& shared, auto sync) {
  sync();
  if (threadIdx.x == 0) shared = take_item(plan);
  sync();
  return uniform(shared);
}

}  // namespace aiter_like
