// A causal depthwise convolution that continues from a pool of states. Bound by memory.
//
// A thread has four channels. Only a request's first three tokens need its state, so one block for
// each request takes those, and reads and writes the state. The other blocks take 16 tokens each,
// wherever the requests begin, and read nothing but `x`.
#pragma once

#include "kernels/common/reduce.h"
#include "requests.h"
#include "values.h"

namespace aiter_like {

template <class X>
struct CausalConv {
  static constexpr int kThreads = 128, kMinBlocks = 3, kRun = 4, kTileTokens = 16;
  static constexpr int kHistory = kMaxConvWidth - 1;

  using Run = Floats<kRun>;

  struct Params : ConvParams {
    FastDiv channel_blocks;
    int request_blocks;
  };

  // A narrower filter has zeros for its oldest taps.
  struct Filter {
    Array<PendingFloats<X, kMaxConvWidth>, kRun> pending;
    PendingFloats<X, kRun> pending_bias;
    Array<Run, kMaxConvWidth> taps{};
    Run bias;

    AL_DEVICE void fetch(const Params& p, int channel) {
      if (p.bias) pending_bias.fetch(p.bias.data, channel, p.bias.dtype);
      if (p.width < kMaxConvWidth) return;
      AL_UNROLL
      for (int c = 0; c < kRun; ++c) pending[c].fetch(p.weight.at(channel + c), 0, p.weight.dtype);
    }

    AL_DEVICE void settle(const Params& p, int channel) {
      bias = pending_bias.get(p.bias.dtype);
      if (p.width == kMaxConvWidth) {
        AL_UNROLL
        for (int i = 0; i < kRun * kMaxConvWidth; ++i)
          taps[i / kRun][i % kRun] = pending[i % kRun].get(p.weight.dtype)[i / kRun];
        return;
      }
      AL_UNROLL
      for (int i = kRun; i < kRun * kMaxConvWidth; ++i) {
        const int tap = i / kRun - (kMaxConvWidth - p.width);
        PendingFloats<X, 1> weight;
        if (tap >= 0) weight.fetch(p.weight.at(channel + i % kRun), tap, p.weight.dtype);
        taps[i / kRun][i % kRun] = weight.get(p.weight.dtype)[0];
      }
    }

    AL_DEVICE Packed<X, kRun> apply(const Params& p, const Run* window) const {
      Run y = bias;
      AL_UNROLL
      for (int i = 0; i < kRun * kMaxConvWidth; ++i)
        y[i % kRun] = fmaf(taps[i / kRun][i % kRun], window[i / kRun][i % kRun], y[i % kRun]);
      AL_UNROLL
      for (int c = 0; c < kRun; ++c) y[c] *= p.has_silu ? fast_sigmoid(y[c]) : 1;
      return narrow<X>(y);
    }
  };

  static AL_DEVICE Packed<X, kRun> input(const Params& p, int token, int channel, bool exists) {
    Packed<X, kRun> x{};
    if (exists) x = load<kRun>(p.x.template at<X>(token) + channel);
    return x;
  }

  template <class S>
  static AL_DEVICE Packed<S, kRun> read_column(const Params& p, int slot, int channel, int column) {
    if (p.is_state_by_column) return load<kRun>(p.state.template at<S>(slot, channel, column));
    Array<S, kRun> values;
    AL_UNROLL
    for (int c = 0; c < kRun; ++c) values[c] = *p.state.template at<S>(slot, channel + c, column);
    return bit_cast<Packed<S, kRun>>(values);
  }

  static AL_DEVICE void with_state_type(const Params& p, auto f) {
    p.state.dtype == DType::kF32 ? f(float{}) : f(X{});
  }

  static AL_DEVICE void write_column(const Params& p, int slot, int channel, int column, Run run) {
    with_state_type(p, [&]<class S>(S) {
      if (p.is_state_by_column)
        return store(p.state.template at<S>(slot, channel, column), narrow<S>(run));
      AL_UNROLL
      for (int c = 0; c < kRun; ++c)
        *p.state.template at<S>(slot, channel + c, column) = narrow<S>(run[c]);
    });
  }

  static AL_DEVICE void start_request(const Params& p, int index, int channel, Filter& filter) {
    const StateRequest request = StateRequest::read(p.requests, index);
    const auto [first, tokens, accepted, slot, has_state] = request;
    if (slot < 0) {
      for (int t = 0; t < tokens; ++t)
        store(p.out.template at<X>(first + t) + channel, Packed<X, kRun>{});
      return;
    }
    Array<Packed<X, kRun>, kHistory> x;
    AL_UNROLL
    for (int t = 0; t < kHistory; ++t) x[t] = input(p, first + t, channel, t < tokens);
    Array<Run, 2 * kHistory> line{};  // tokens -3 to 2
    const int unused = kMaxConvWidth - p.width;
    if (has_state) {
      with_state_type(p, [&]<class S>(S) {
        Array<Packed<S, kRun>, kHistory> columns{};
        AL_UNROLL
        for (int i = 0; i < kHistory; ++i) {
          if (i >= unused)
            columns[i] =
                read_column<S>(p, request.slot, channel, max(request.accepted - 1, 0) + i - unused);
        }
        AL_UNROLL
        for (int i = 0; i < kHistory; ++i) line[i] = widen(columns[i]);
      });
    }
    filter.settle(p, channel);
    AL_UNROLL
    for (int t = 0; t < kHistory; ++t) {
      line[kHistory + t] = widen(x[t]);
      if (t < tokens) store(p.out.template at<X>(first + t) + channel, filter.apply(p, &line[t]));
    }

    // Drafts leave the state after their first token, and then the rest of them.
    const int from = (accepted ? 1 : tokens) - (p.width - 1);
    AL_UNROLL
    for (int t = 1 - kHistory; t < kHistory; ++t) {
      if (t >= from && t < tokens) write_column(p, slot, channel, t - from, line[kHistory + t]);
    }
    AL_NO_UNROLL
    for (int i = -1; i < p.requests.checkpoints; ++i) {
      const Checkpoint point = i < 0
                                   ? Checkpoint{tokens, slot}
                                   : Checkpoint::read(p.requests, index, i, accepted ? 0 : tokens);
      const int oldest = i < 0 ? from : point.offset - (p.width - 1);
      AL_NO_UNROLL
      for (int t = max(oldest, kHistory); t < point.offset; ++t)
        write_column(p, point.slot, channel, t - oldest, widen(input(p, first + t, channel, true)));
    }
  }

  // A bit for each token of the tile that is in a request with a slot, past its first three.
  static AL_DEVICE uint32_t tokens_to_write(const StateBatch& all, int first) {
    constexpr int kAtOnce = 4;  // requests whose ends a lane loads together
    uint32_t mask = 0;
    for (int base = lane_id(); base < all.batch; base += kAtOnce * kWaveSize) {
      uint32_t near = 0;
      AL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = min(base + i * kWaveSize, all.batch - 1);
        const int64_t begin = all.qo_indptr[index], end = all.qo_indptr[index + 1];
        near |= (begin < first + kTileTokens && end > first && end - begin > kHistory) << i;
      }
      for (int i = 0; near >> i; ++i) {
        if (!(near >> i & 1)) continue;
        const auto request = StateRequest::read(all, min(base + i * kWaveSize, all.batch - 1));
        const int begin = max(request.first_token + kHistory - first, 0);
        const int end = min(request.first_token + request.tokens - first, kTileTokens);
        if (request.slot >= 0 && begin < end) mask |= (1u << end) - (1u << begin);
      }
    }
    return wave_reduce(mask, [](uint32_t a, uint32_t b) { return a | b; });
  }

  static AL_DEVICE void continue_requests(const Params& p, int first, int channel, Filter& filter) {
    const bool exists = channel < p.channels;
    Array<Packed<X, kRun>, kHistory + kTileTokens> x;
    AL_UNROLL
    for (int i = 0; i < kHistory + kTileTokens; ++i) {
      const uint32_t token = first + i - kHistory;
      x[i] = input(p, token, channel, exists && token < uint32_t(p.requests.tokens));
    }
    const uint32_t mask = tokens_to_write(p.requests, first);
    if (!exists || !mask) return;
    filter.settle(p, channel);
    AL_UNROLL
    for (int t = 0; t < kTileTokens; ++t) {
      const Run window[] = {widen(x[t]), widen(x[t + 1]), widen(x[t + 2]), widen(x[t + 3])};
      const auto y = filter.apply(p, window);
      if (mask >> t & 1) store(p.out.template at<X>(first + t) + channel, y);
    }
  }

  static AL_DEVICE void run(const Params& p) {
    const auto [index, channel_block] = p.channel_blocks.divmod(blockIdx.x);
    const int channel = (channel_block * kThreads + threadIdx.x) * kRun;
    Filter filter;
    if (channel < p.channels) filter.fetch(p, channel);
    if (index >= p.request_blocks) {
      continue_requests(p, (index - p.request_blocks) * kTileTokens, channel, filter);
    } else if (channel < p.channels) {
      start_request(p, index, channel, filter);
    }
  }

  static void launch(const ConvParams& p, const Stream& stream) {
    const int64_t channel_blocks = ceil_div(p.channels, kThreads * kRun);
    const bool is_ragged = bool(p.requests.qo_indptr);
    const int requests = p.requests.batch + 2 * is_ragged;
    const int tiles = is_ragged * ceil_div(p.requests.tokens, kTileTokens);
    launch_kernel<CausalConv>({(int64_t{requests} + tiles) * channel_blocks},
                              Params{p, FastDiv::by(channel_blocks), requests}, stream);
  }
};

}  // namespace aiter_like
