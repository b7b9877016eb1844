// A causal depthwise convolution that continues from a pool of states. Bound by memory.
//
// A thread has four channels. Only a request's first three tokens need its state, so `StartConv`
// takes those, and reads and writes the state. In a step of decodes or drafts it takes every token.
// `ContinueConv` tiles the other tokens, wherever the requests begin, and reads nothing but `x`.
#pragma once

#include "kernels/common/reduce.h"
#include "requests.h"
#include "values.h"

namespace aiter_like {

template <class X>
struct CausalConv {
  static constexpr int kThreads = 128, kRun = 4, kHistory = kMaxConvWidth - 1;

  using Run = Floats<kRun>;

  struct Params : ConvParams {
    FastDiv channel_blocks;
  };

  static AL_DEVICE void with_type(DType dtype, auto f) {
    dtype == DType::kF32 ? f(float{}) : f(X{});
  }

  // A narrower filter leaves out the oldest taps.
  struct Filter {
    Array<Run, kMaxConvWidth> taps{};
    Run bias{};

    AL_DEVICE Filter(const Params& p, int channel) {
      if (p.bias)
        bias = PendingFloats<X, kRun>::fetch(p.bias.data, channel, p.bias.dtype).get(p.bias.dtype);
      with_type(p.weight.dtype, [&]<class W>(W) {
        if (p.width == kMaxConvWidth) [[likely]] {
          AL_UNROLL
          for (int i = 0; i < kRun * kMaxConvWidth; ++i)
            taps[i / kRun][i % kRun] =
                widen(load<kMaxConvWidth>(p.weight.template at<W>(channel + i % kRun)))[i / kRun];
        } else {
          AL_UNROLL
          for (int i = kRun; i < kRun * kMaxConvWidth; ++i) {
            const int tap = i / kRun - (kMaxConvWidth - p.width);
            if (tap >= 0)
              taps[i / kRun][i % kRun] = widen(p.weight.template at<W>(channel + i % kRun)[tap]);
          }
        }
      });
    }

    AL_DEVICE Packed<X, kRun> apply(const Params& p, const Run* window) const {
      Run y = bias;
      AL_UNROLL
      for (int i = 0; i < kRun * kMaxConvWidth; ++i) {
        const int tap = i / kRun, c = i % kRun;
        if (tap >= 2 || tap + p.width >= kMaxConvWidth)
          y[c] = fmaf(taps[tap][c], window[tap][c], y[c]);
      }
      AL_UNROLL
      for (int c = 0; c < kRun; ++c) {
        const float silu = y[c] * fast_sigmoid(y[c]);
        y[c] = p.has_silu ? silu : y[c];
      }
      return narrow<X>(y);
    }
  };

  static AL_DEVICE Packed<X, kRun> input(const Params& p, int token, int channel) {
    return load<kRun>(p.x.template at<X>(token) + channel);
  }

  // The grid has `count` runs of blocks, each of which covers the channels.
  template <class Kernel>
  static void launch_over(int64_t count, const ConvParams& p, const Stream& stream) {
    const int64_t channel_blocks = ceil_div(p.channels, kThreads * kRun);
    launch_kernel<Kernel>({count * channel_blocks}, Params{p, FastDiv::by(channel_blocks)}, stream);
  }

  static AL_DEVICE FastDiv::Result index_and_channel(const Params& p) {
    const auto [index, channel_block] = p.channel_blocks.divmod(blockIdx.x);
    return {index, int(channel_block * kThreads + threadIdx.x) * kRun};
  }
};

template <class X>
struct StartConv : CausalConv<X> {
  using Conv = CausalConv<X>;
  using Conv::kHistory, Conv::kRun, Conv::input, Conv::with_type;
  using typename Conv::Params, typename Conv::Run;

  static constexpr int kMinBlocks = 6;

  template <class S>
  static AL_DEVICE Packed<S, kRun> read_column(const Params& p, int slot, int channel, int column) {
    if (p.is_state_by_column) return load<kRun>(p.state.template at<S>(slot, channel, column));
    Array<S, kRun> values;
    AL_UNROLL
    for (int c = 0; c < kRun; ++c) values[c] = *p.state.template at<S>(slot, channel + c, column);
    return bit_cast<Packed<S, kRun>>(values);
  }

  static AL_DEVICE void write_column(const Params& p, int slot, int channel, int column, Run run) {
    with_type(p.state.dtype, [&]<class S>(S) {
      if (p.is_state_by_column)
        return store(p.state.template at<S>(slot, channel, column), narrow<S>(run));
      AL_UNROLL
      for (int c = 0; c < kRun; ++c)
        *p.state.template at<S>(slot, channel + c, column) = narrow<S>(run[c]);
    });
  }

  static AL_DEVICE void run(const Params& p) {
    const FastDiv::Result place = Conv::index_and_channel(p);
    const int index = place.quotient, channel = place.remainder;
    if (channel >= p.channels) return;
    const StateRequest request = StateRequest::read(p.requests, index);
    const auto [first, tokens, accepted, slot, has_state] = request;
    if (slot < 0) [[unlikely]] {
      AL_NO_UNROLL
      for (int t = 0; t < tokens; ++t)
        store(p.out.template at<X>(first + t) + channel, Packed<X, kRun>{});
      return;
    }
    Packed<X, kRun> x = input(p, first, channel);
    const int unused = kMaxConvWidth - p.width;
    Array<Run, kMaxConvWidth> window{};
    Array<Packed<X, kRun>, kHistory> narrow_columns{};
    AL_UNROLL
    for (int i = 0; i < kHistory; ++i) {
      const int column = max(accepted - 1, 0) + i - unused;
      if (!has_state || i < unused) continue;
      if (p.state.dtype == DType::kF32)
        window[i + 1] = widen(read_column<float>(p, slot, channel, column));
      else
        narrow_columns[i] = read_column<X>(p, slot, channel, column);
    }
    const typename Conv::Filter filter(p, channel);
    AL_UNROLL
    for (int i = 0; i < kHistory; ++i) {
      if (p.state.dtype != DType::kF32) window[i + 1] = widen(narrow_columns[i]);
    }

    // Drafts leave the state after their first token, and then the rest of them.
    const int count = p.is_decode ? tokens : min(tokens, kHistory), kept = accepted ? 1 : tokens;
    AL_NO_UNROLL
    for (int t = 0; t < count; ++t) {
      window = {window[1], window[2], window[3], widen(x)};
      if (t + 1 < count) x = input(p, first + t + 1, channel);
      store(p.out.template at<X>(first + t) + channel, filter.apply(p, window.item));
      AL_UNROLL
      for (int i = 0; i < kHistory; ++i) {
        const int column = t + 1 - kept + i - unused;
        if (column >= 0 && (i + 1 == kHistory || t == 0))
          write_column(p, slot, channel, column, window[i + 1]);
      }
    }
    if (p.is_decode && !p.requests.checkpoints) return;
    AL_NO_UNROLL
    for (int i = -1; i < p.requests.checkpoints; ++i) {
      const Checkpoint point = i < 0
                                   ? Checkpoint{tokens, slot}
                                   : Checkpoint::read(p.requests, index, i, accepted ? 0 : tokens);
      if (i >= 0 && point.slot == slot) continue;
      const int oldest = (i < 0 ? kept : point.offset) - (p.width - 1);
      AL_NO_UNROLL
      for (int t = max(oldest, count); t < point.offset; ++t)
        write_column(p, point.slot, channel, t - oldest, widen(input(p, first + t, channel)));
    }
  }

  static void launch(const ConvParams& p, const Stream& stream) {
    Conv::template launch_over<StartConv>(p.requests.batch + (p.requests.qo_indptr ? 2 : 0), p,
                                          stream);
  }
};

template <class X>
struct ContinueConv : CausalConv<X> {
  using Conv = CausalConv<X>;
  using Conv::kHistory, Conv::kRun;
  using typename Conv::Params, typename Conv::Run;

  static constexpr int kMinBlocks = 4, kTileTokens = 16;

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

  static AL_DEVICE void run(const Params& p) {
    const auto [tile, own_channel] = Conv::index_and_channel(p);
    const int first = tile * kTileTokens, channel = min(own_channel, p.channels - kRun);
    Array<Packed<X, kRun>, kHistory + kTileTokens> x;
    AL_UNROLL
    for (int i = 0; i < kHistory + kTileTokens; ++i)
      x[i] = Conv::input(p, min(max(first + i - kHistory, 0), p.requests.tokens - 1), channel);
    const uint32_t mask = tokens_to_write(p.requests, first);
    if (own_channel >= p.channels || !mask) return;
    const typename Conv::Filter filter(p, channel);
    AL_UNROLL
    for (int t = 0; t < kTileTokens; ++t) {
      const Run window[] = {widen(x[t]), widen(x[t + 1]), widen(x[t + 2]), widen(x[t + 3])};
      const auto y = filter.apply(p, window);
      if (mask >> t & 1) store(p.out.template at<X>(first + t) + channel, y);
    }
  }

  static void launch(const ConvParams& p, const Stream& stream) {
    Conv::template launch_over<ContinueConv>(ceil_div(p.requests.tokens, kTileTokens), p, stream);
  }
};

}  // namespace aiter_like
