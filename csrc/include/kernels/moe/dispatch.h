// Sends each token once to every rank that holds one of its experts.
//
//   experts [tokens, top_k], payloads [tokens, width]  ->  each target's [this rank, row, width]
//
// A block takes a run of tokens; with few tokens, several blocks share one. It finds their rows by
// counting the targets of all earlier tokens for itself, a tile at a time. That needs no atomics
// and keeps rows in token order. A wave then reads each segment once and writes it to all its
// targets. The last block to finish waits for the peers. Bound by the writes, or with few tokens by
// latency.
#pragma once

#include "kernels/moe/barrier.h"
#include "kernels/moe/segments.h"

namespace aiter_like {

template <int kBlockThreads, int kLoads, int kResidentBlocks>
struct Dispatch {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = kResidentBlocks;
  static constexpr int kWaves = kThreads / kWaveSize, kTile = kThreads;
  static_assert(kTile <= 256 && kThreads >= kMaxRanks);

  struct Params : DispatchParams {
    Segments<kLoads> segments;
    int tokens_per_block;
  };

  struct Shared {
    LaneMask votes[kMaxRanks][kWaves];  // the tile's tokens that go to each rank
    int sent[kMaxRanks];                // before this tile
    struct {
      uint8_t rank, row;  // counted from `sent`
    } targets[kMaxExpertsPerToken][kTile];
    uint8_t target_count[kTile];
    int saw_bad_expert, is_last;
  };

  static void launch(const DispatchParams& p, const Stream& stream) {
    const auto segments = Segments<kLoads>::of(p.payloads);
    const int most = resident_blocks<Dispatch>(p.ranks, stream), tokens = p.tokens ? p.tokens : 1;
    const int tokens_per_block = ceil_div(tokens, most), runs = ceil_div(tokens, tokens_per_block);
    const int wanted = ceil_div(segments.per_row.divisor, kWaves);
    launch_kernel<Dispatch>({runs, wanted < most / runs ? wanted : most / runs},
                            Params{p, segments, tokens_per_block}, stream);
  }

  // A bit for each rank that the token goes to.
  static AL_DEVICE uint64_t ranks_of(const Params& p, int token, Shared& shared) {
    constexpr int kInFlight = 8;
    const ExpertPlacement& place = p.placement;
    const int in_larger = place.larger_ranks * place.larger.divisor;
    uint64_t ranks = 0;
    AL_NO_UNROLL
    for (int k = 0; k < p.top_k; k += kInFlight) {
      Array<int64_t, kInFlight> experts;
      AL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        experts[i] = load_index(p.experts.at(token, min(k + i, p.top_k - 1)), p.experts.dtype);
      }
      AL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (experts[i] >= place.experts.size) {
          shared.saw_bad_expert = true;
        } else if (const int e = int(experts[i]); experts[i] >= 0) {
          ranks |= uint64_t{1} << (e < in_larger ? place.larger.div(e)
                                                 : place.smaller.div(e - place.larger_ranks));
        }
      }
    }
    return ranks;
  }

  // How many tokens of the tile's first `waves` waves go to `rank`.
  static AL_DEVICE int votes_for(int rank, int waves, const Shared& shared) {
    int count = 0;
    AL_UNROLL
    for (int w = 0; w < kWaves; ++w) count += w < waves ? count_lanes(shared.votes[rank][w]) : 0;
    return count;
  }

  static AL_DEVICE void route(const Params& p, int token, uint64_t ranks, Shared& shared) {
    const LaneMask earlier_lanes = (LaneMask{1} << lane_id()) - 1;
    int* const routes = p.routes.template at<int>(token);
    int count = 0;
    for (; ranks; ranks &= ranks - 1, ++count) {
      const int rank = __builtin_ffsll(ranks) - 1;
      const int row = votes_for(rank, wave_id(), shared) +
                      count_lanes(shared.votes[rank][wave_id()] & earlier_lanes);
      shared.targets[count][threadIdx.x] = {uint8_t(rank), uint8_t(row)};
      if (blockIdx.y == 0) routes[count] = rank << kRouteRowBits | (shared.sent[rank] + row);
    }
    shared.target_count[threadIdx.x] = count;
    AL_NO_UNROLL
    for (; blockIdx.y == 0 && count < p.fan_out; ++count) routes[count] = kNoRoute;
  }

  // Calls `f(token, segment, its address)` for this wave's segments of tokens [first, last).
  template <class F>
  static AL_DEVICE void for_segments(const Params& p, int first, int last, F f) {
    const int items = (last - first) * p.segments.per_row.divisor;
    AL_NO_UNROLL
    for (int item = blockIdx.y * kWaves + wave_id(); item < items; item += gridDim.y * kWaves) {
      const auto [row, index] = p.segments.per_row.divmod(item);
      const auto segment = p.segments.find(p.payloads, index);
      f(first + row, segment,
        p.payloads.item[segment.payload].from.at(0, first + row) + segment.column);
    }
  }

  static AL_DEVICE void send(const Params& p, int first, int last, const Shared& shared) {
    for_segments(p, first, last, [&](int token, auto segment, const char* from) {
      const Payload& payload = p.payloads.item[segment.payload];
      const int64_t offset = p.offsets[segment.payload] + segment.column;
      const auto target = [&](int t) {
        const auto [rank, row] = shared.targets[t][token % kTile];
        return p.ranks.memory[rank] + offset + int64_t{shared.sent[rank] + row} * payload.row_bytes;
      };
      Segments<kLoads>::copy(payload.access_bytes, from, segment.bytes,
                             shared.target_count[token % kTile], target);
    });
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const int thread = threadIdx.x, first = blockIdx.x * p.tokens_per_block;
    const int last = min(first + p.tokens_per_block, p.tokens);
    SignalPad& own = signal_pad(p.ranks, p.ranks.self);
    uint32_t epoch = p.barrier ? own.epoch : 0;
    const int64_t combine_end = p.barrier ? own.combine_end : 0;
    for_segments(p, first, min(first + 1, last), [](int, auto segment, const char* from) {
      if (lane_id() * 64 < segment.bytes) expect_read(from + lane_id() * 64);
    });
    if (thread < kMaxRanks) shared.sent[thread] = 0;
    if (thread == 0) shared.saw_bad_expert = false;
    sync_block();

    for (int tile = 0; tile < last || tile == 0; tile += kTile) {
      const int token = tile + thread;
      const uint64_t ranks = token < last ? ranks_of(p, token, shared) : 0;
      for (int rank = 0; rank < p.ranks.count; ++rank) {
        const LaneMask votes = ballot(ranks >> rank & 1);
        if (lane_id() == 0) shared.votes[rank][wave_id()] = votes;
      }
      sync_block();
      if (token >= first && token < last) route(p, token, ranks, shared);
      const int added = thread < p.ranks.count ? votes_for(thread, kWaves, shared) : 0;
      // In a tight workspace these rows may lie where slower peers still read the last combine.
      if (tile == 0 && p.start < combine_end) {
        ++epoch;
        if (wave_id() == 0) arrive_and_wait(p.ranks, p.barrier, epoch);
      }
      sync_block();
      send(p, max(first, tile), min(last, tile + kTile), shared);
      sync_block();
      if (thread < p.ranks.count) shared.sent[thread] += added;
    }

    if (last == p.tokens && blockIdx.y == 0 && thread < p.ranks.count) {
      *reinterpret_cast<DispatchHeader*>(p.ranks.memory[thread] + p.header_offset) = {
          shared.sent[thread], shared.saw_bad_expert};
      if (p.barrier && shared.saw_bad_expert) p.placement.experts.fault.report();
    }
    if (!p.barrier) return;
    sync_block();
    if (thread == 0) shared.is_last = is_last_block(own);
    sync_block();
    if (!shared.is_last || wave_id() != 0) return;
    arrive_and_wait(p.ranks, p.barrier, ++epoch);
    if (thread == 0) own.epoch = epoch;
  }
};

}  // namespace aiter_like
