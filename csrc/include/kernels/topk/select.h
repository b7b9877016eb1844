// Exact top-k, written in the order of position.
//
//   input [rows, width]  ->  maxima [rows, groups]  ->  values, indices [rows, k]
//
// The k largest scores of a row lie in the k groups of adjacent scores with the largest maxima,
// under either tie rule. So a long row is read once, by as many blocks as it takes, for its maxima;
// that is bound by memory. One block then selects k groups, and the k scores within them, from
// about sqrt(width * k) keys each time; that is bound by latency. A short row skips the groups.
#pragma once

#include "kernels/common/reduce.h"
#include "kernels/topk/radix.h"
#include "kernels/topk/result.h"

namespace aiter_like {

struct TopKPlan : TopKParams {
  int log2_group;
  FastDiv blocks_per_row;  // of TopKMaxima
};

template <int kBlockThreads, int kRuns>
struct TopKMaxima {
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kScoresPerBlock = kThreads * kRuns * kRun;
  static constexpr int kMaxLanes = 32;  // a group is one run from each lane of a subwarp

  static AL_DEVICE void run(const TopKPlan& p) {
    const auto [index, part] = p.blocks_per_row.divmod(blockIdx.x);
    const ScoreRow row = candidates(p, index);
    if (part * kScoresPerBlock >= row.length) return;
    Array<int, kRuns> starts;
    AL_UNROLL
    for (int r = 0; r < kRuns; ++r) {
      starts[r] = part * kScoresPerBlock + (r * kThreads + threadIdx.x) * kRun;
    }
    const Runs<kRuns> runs = row.load_runs(starts);
    const int lanes = (1 << p.log2_group) / kRun;
    AL_UNROLL
    for (int r = 0; r < kRuns; ++r) {
      uint32_t largest = 0;
      AL_UNROLL
      for (int i = 0; i < kRun; ++i) largest = max(largest, key_of(runs[r][i]));
      largest = subwarp_reduce<kMaxLanes>(largest, Max{}, lanes);
      if ((threadIdx.x & (lanes - 1)) == 0 && starts[r] < row.length) {
        p.maxima.at<float>(index)[starts[r] >> p.log2_group] = score_of(largest);
      }
    }
  }
};

template <int kMaxThreads, int kRuns, int kResidentBlocks>
struct TopKSelect {
  using Tiles = KeyTiles<kRuns>;
  static constexpr int kKeys = Tiles::kKeys, kThreads = kMaxThreads, kMinBlocks = kResidentBlocks;
  static constexpr int kMaxGroups = 4096;  // a larger k reads the whole row in every pass

  struct Shared {
    union {
      RadixShared<kThreads> radix;
      uint16_t taken[kThreads * kKeys];  // items of one tile
    };
    int partial[2][kThreads / kWaveSize];
    int groups[kMaxGroups];
  };

  // Calls `take(ranks, positions)` for the items that the cut keeps, ranked in their own order.
  // They pass through shared memory so that adjacent threads get adjacent ranks.
  template <class Take>
  static AL_DEVICE void compact(Tiles& tiles, const Cut& cut, bool prefer_last, Shared& shared,
                                Take take) {
    int ranked = 0;
    int tie = prefer_last ? cut.wanted - cut.tied : 0;  // ties in [0, wanted) are kept
    tiles.each_tile([&](int first) {
      uint32_t kept = tiles.matches([&](uint32_t key) { return key >= cut.edge.low; });
      if (cut.wanted != cut.tied) {
        uint32_t ties = tiles.matches([&](uint32_t key) { return key == cut.edge.low; });
        const auto [before, total] = block_prefix_sum<int>(__popc(ties), shared.partial[0]);
        for (uint32_t mine = tie + before; ties; ties &= ties - 1, ++mine) {
          if (mine >= cut.wanted) kept ^= ties & -ties;
        }
        tie += total;
      }
      const auto [before, total] = block_prefix_sum<int>(__popc(kept), shared.partial[1]);
      AL_NO_UNROLL
      for (int slot = before + __popc(kept); kept;) {
        const int last = 31 - __clz(kept);
        shared.taken[--slot] = threadIdx.x * kKeys + last;
        kept ^= 1u << last;
      }
      sync_block();
      TopKResult::each_batch(
          total, ranked, [&](int i) { return tiles.position(first + shared.taken[i]); }, take);
      ranked += total;
    });
  }

  static AL_DEVICE void run(const TopKPlan& p, Shared& shared) {
    const ScoreRow row = candidates(p, blockIdx.x);
    const TopKResult result(p, blockIdx.x, row);
    const int k = min(p.k, row.length);
    const bool is_grouped =
        p.maxima && row.length > max(k << p.log2_group, int(blockDim.x) * kKeys);
    const int groups = ceil_div(row.length, 1 << p.log2_group);

    // Both selections run the same instructions, which the second finds in the cache.
    KeyRange range{1, kNanKey};
    AL_NO_UNROLL
    for (bool of_groups = is_grouped;; of_groups = false) {
      Tiles tiles = of_groups    ? Tiles({p.maxima.at(blockIdx.x), DType::kF32, groups}, groups)
                    : is_grouped ? Tiles(row, k << p.log2_group, shared.groups, p.log2_group)
                                 : Tiles(row, row.length);
      const Cut cut = radix_select(range, k, shared.radix, [&](auto count) {
        tiles.each_key([&](uint32_t key, int) { count(key, 1); });
      });
      compact(tiles, cut, p.prefer_last, shared, [&](auto ranks, auto positions) {
        if (of_groups) {
          AL_UNROLL
          for (int i = 0; i < TopKResult::kBatch; ++i) shared.groups[ranks[i]] = positions[i];
        } else if (p.sorted) {
          result.set_indices(ranks, positions);
        } else {
          result.finish(ranks, positions);
        }
      });
      if (!of_groups) break;
      range = {cut.edge.low, cut.ceiling};
      sync_block();
    }
    for (int rank = k + threadIdx.x; rank < p.k; rank += blockDim.x) result.finish_one(rank, -1);
  }
};

template <class Maxima, class Select>
void launch_top_k_selection(const TopKParams& params, const Stream& stream) {
  const int rows = params.input.count, width = params.input.width, k = params.k;
  TopKPlan p{params, std::countr_zero(unsigned{kMinTopKGroup}),
             FastDiv::by(ceil_div(width, Maxima::kScoresPerBlock))};
  // The group size at which the larger of the two selections is smallest.
  const auto keys = [&](int log2_group) {
    const int64_t groups = ceil_div(width, 1 << log2_group), scores = int64_t{k} << log2_group;
    return groups > scores ? groups : scores;
  };
  while ((1 << p.log2_group) < Maxima::kMaxLanes * kRun &&
         keys(p.log2_group + 1) < keys(p.log2_group)) {
    ++p.log2_group;
  }
  if (k > Select::kMaxGroups || keys(p.log2_group) >= width) p.maxima = {};
  if (p.maxima) launch_kernel<Maxima>({int64_t{rows} * p.blocks_per_row.divisor}, p, stream);
  const int threads =
      Select::Tiles::threads_for(p.maxima ? keys(p.log2_group) : width, Select::kThreads);
  launch_kernel<Select>({rows, 1, threads}, p, stream);
}

}  // namespace aiter_like
