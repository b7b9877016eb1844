// Adds up what the ranks computed for each token.
//
//   each target's [this rank, row, hidden]  ->  out [tokens, hidden]
//
// Every block first waits for the peers. A wave then takes 16 bytes a lane of one token, reads them
// from all of the token's targets at once, and sums in fp32 by rising rank. After a failed barrier
// the output is NaN. Bound by the reads, or with few tokens by latency.
#pragma once

#include "kernels/common/packed.h"
#include "kernels/moe/barrier.h"

namespace aiter_like {

template <class X, int kBlockThreads, int kInFlight, int kResidentBlocks>
struct Combine {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = kResidentBlocks;
  static constexpr int kWaves = kThreads / kWaveSize, kChunk = 8, kSpan = kWaveSize * kChunk;
  static_assert(kMaxExpertsPerToken <= kWaveSize && kMaxExpertsPerToken % kInFlight == 0);

  struct Params : CombineParams {
    FastDiv segments;  // of a token
  };

  struct Shared {
    int has_passed;
  };

  static void launch(const CombineParams& p, const Stream& stream) {
    const FastDiv segments = FastDiv::by(ceil_div(p.hidden, kSpan));
    const int wanted = p.tokens ? ceil_div(p.tokens * segments.divisor, kWaves) : 1;
    const int most = resident_blocks<Combine>(p.ranks, stream);
    launch_kernel<Combine>({wanted < most ? wanted : most}, Params{p, segments}, stream);
  }

  // Lane i holds the token's i-th route.
  static AL_DEVICE int load_route(const Params& p, int item) {
    const int token = p.segments.div(item);
    if (token >= p.tokens || lane_id() >= p.fan_out) return kNoRoute;
    return p.routes.template at<int>(token)[lane_id()];
  }

  static AL_DEVICE Floats<kChunk> sum(const Params& p, int routes, int column) {
    const int64_t offset = p.offset + column * int(sizeof(X));
    Floats<kChunk> total{};
    AL_NO_UNROLL
    for (int first = 0; first < p.fan_out; first += kInFlight) {
      Array<Packed<X, kChunk>, kInFlight> held{};
      AL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        // In a vector register, AMD would wait for each rank's address, and so for the load before.
        const int shuffled = shuffle(routes, first + i);
        const int route = kWaveSize > 32 ? uniform(shuffled) : shuffled;
        const uint32_t row = route & ((1 << kRouteRowBits) - 1);
        if (route == kNoRoute || column >= p.hidden || row >= uint32_t(p.rows)) continue;
        const char* const rows = p.ranks.memory[route >> kRouteRowBits] + offset;
        held[i] = load<kChunk>(reinterpret_cast<const X*>(rows) + uint64_t{row} * p.hidden);
      }
      AL_UNROLL
      for (int i = 0; i < kInFlight; ++i) total = total + widen(held[i]);
    }
    return total;
  }

  static AL_DEVICE bool wait_for_peers(const Params& p, Shared& shared) {
    SignalPad& own = signal_pad(p.ranks, p.ranks.self);
    const uint32_t epoch = own.epoch + 1;
    sync_block();
    if (wave_id() == 0) {
      const bool has_passed = arrive_and_wait(p.ranks, p.barrier, epoch);
      if (lane_id() == 0) shared.has_passed = has_passed;
    } else if (threadIdx.x == kThreads - 1 && is_last_block(own)) {
      own.epoch = epoch;
      own.combine_end = p.end;
    }
    sync_block();
    return shared.has_passed;
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const int items = p.tokens * p.segments.divisor, step = gridDim.x * kWaves;
    int item = blockIdx.x * kWaves + wave_id(), routes = load_route(p, item);
    const bool has_passed = !p.barrier || wait_for_peers(p, shared);
    AL_NO_UNROLL
    for (; item < items; item += step) {
      const int next_routes = load_route(p, item + step);
      const auto [token, segment] = p.segments.divmod(item);
      const int column = segment * kSpan + lane_id() * kChunk;
      const Floats<kChunk> total =
          has_passed ? sum(p, routes, column) : filled<kChunk>(bit_cast<float>(0x7FC00000));
      if (column < p.hidden) store(p.out.template at<X>(token) + column, narrow<X>(total));
      routes = next_routes;
    }
  }
};

}  // namespace aiter_like
