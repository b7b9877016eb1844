// Turns 32 tokens of one value head into a Chunk. Four waves do it together:
//
//   1. the products of each token's key and query with the earlier keys, decayed in between
//   2. a triangular solve in fp32, with a thread for each row of the two halves of `mix`
//
// No factor is ever above 1, so no gate is too strong.
#pragma once

#include <algorithm>

#include "channel_gates.h"
#include "head_gates.h"

namespace aiter_like {

template <class X, bool kPerChannel, class Products>
struct PrepareChunk : std::conditional_t<kPerChannel, ChannelGates<X>, HeadGates<X, Products>> {
  using Gates = std::conditional_t<kPerChannel, ChannelGates<X>, HeadGates<X, Products>>;
  using Prepared = typename Chunk<X, kPerChannel>::Prepared;
  using Scratch = typename Gates::Scratch;

  // The inputs that come through registers. `g` and `beta` are for this lane's token.
  struct Scalars {
    typename Gates::Parameters parameters;
    PendingFloats<X, 1> g, beta;
    int tokens;
  };

  static AL_DEVICE Scalars fetch(const DeltaRuleParams& p, TokenRange tokens, int head) {
    const int token = tokens.first + min(int(threadIdx.x % kChunkTokens), tokens.count - 1);
    return {Gates::fetch_parameters(p, head),
            PendingFloats<X, 1>::fetch(p.g.at(token, head), 0, p.g.dtype),
            PendingFloats<X, 1>::fetch(p.beta.at(token, head), 0, p.beta.dtype), tokens.count};
  }

  // The copies of `Gates::for_pieces` must have landed for the whole group, which `sync` joins.
  // `start_next` may start them again. One more `sync` must come before `out` is read.
  static AL_DEVICE void run(const DeltaRuleParams& p, const Scalars& scalars,
                            const QueriesAndKeys<X>& inputs, Scratch& scratch, Prepared& out,
                            auto sync, auto start_next) {
    const int wave = wave_in_group();
    const float beta = beta_of(p, scalars);
    if (wave == 0) scratch.beta[lane_id() % kChunkTokens] = beta;
    Gates::multiply(p, scalars, wave, inputs, scratch, out, sync);
    sync();
    start_next();
    if (wave * kWaveSize >= 2 * kChunkTokens) return;
    if constexpr (kPerChannel)
      solve(p, wave, scratch, out.mixing);
    else
      solve(p, wave, scratch, out);
  }

  static AL_DEVICE float beta_of(const DeltaRuleParams& p, const Scalars& scalars) {
    const float beta = activated_beta(p, scalars.beta.get(p.beta.dtype)[0]);
    return lane_id() % kChunkTokens < scalars.tokens ? beta : 0;
  }

  // With A the keys' products below the diagonal, and D the betas over the keys' squares, a thread
  // solves y (I + D A) = b by back substitution. b is a row of I, or of the queries' products.
  static AL_DEVICE void solve(const DeltaRuleParams& p, int wave, Scratch& scratch, auto& out) {
    const int thread = wave * kWaveSize + lane_id(), token = thread % kChunkTokens;
    const int t = thread / 32 * 16 + thread % 16, is_query = thread / 16 % 2;
    const float beta = scratch.beta[token], key_factor = norm_factor(p, scratch.squares[0][token]);
    const float factor = (is_query ? p.scale : 1) * norm_factor(p, scratch.squares[is_query][t]);
    float from_start = 1, to_end = 1;
    if constexpr (!kPerChannel) {
      from_start = fast_exp2(scratch.log_decay[0][t]);
      to_end = fast_exp2(scratch.log_decay[0][kChunkTokens - 1] - scratch.log_decay[0][t]);
    }
    // A row of I is made from the betas, which are finite, by the same instructions.
    Floats<kChunkTokens> y =
        widen(load<kChunkTokens>(is_query ? scratch.with_keys[1][t] : scratch.beta));
    const uint32_t taken = is_query ? (2u << t) - 1 : 1u << t;
    const float times = is_query ? factor : 0, plus = is_query ? 0 : to_end;
    AL_UNROLL
    for (int s = 0; s < kChunkTokens; ++s) y[s] = taken >> s & 1 ? fmaf(y[s], times, plus) : 0;
    float* const gains = scratch.gains[thread / 32];
    store(gains + 2 * token,
          narrow<float>(Floats<2>{beta * key_factor, -beta * key_factor * key_factor}));
    sync_wave();

    // The first 16 rows end in zeros.
    if ((wave + 1) * kWaveSize > 32) substitute<16>(y, gains, scratch);
    substitute<0>(y, gains, scratch);
    const auto pieces = bit_cast<Array<Packed<X, 8>, kChunkTokens / 8>>(narrow<X>(y));
    AL_UNROLL
    for (int i = 0; i < kChunkTokens / 8; ++i)
      store(out.mix.at(t, is_query * kChunkTokens + 8 * i), pieces[i]);
    (is_query ? out.query_factor : out.key_factor)[t] = from_start * factor;
    if (!kPerChannel && !is_query && t == kChunkTokens - 1) out.decay[0] = from_start;
  }

  static AL_DEVICE bool solves() { return wave_in_group() * kWaveSize < 2 * kChunkTokens; }

 private:
  // A block's second group counts from its middle, so that the two solve on different schedulers.
  static AL_DEVICE int wave_in_group() {
    return uniform((wave_id() ^ wave_id() / kGroupWaves * 2) % kGroupWaves);
  }

  // The steps for columns kFirst + 15 down to kFirst.
  template <int kFirst>
  static AL_DEVICE void substitute(Floats<kChunkTokens>& y, const float* gains,
                                   const Scratch& scratch) {
    AL_UNROLL
    for (int u = kFirst + 15; u >= kFirst; --u) {
      if (!kPerChannel && u % 4 == 3) sync_wave();  // or loads move up until registers spill
      const Floats<4> pairs = widen(load<4>(gains + u / 2 * 4));
      const float weight = y[u] * pairs[u % 2 * 2 + 1];
      y[u] *= pairs[u % 2 * 2];
      AL_UNROLL
      for (int s = kChunkTokens - 4; s >= 0; s -= 4) {
        if (s >= u) continue;
        const Floats<4> products = widen(load<4>(&scratch.with_keys[0][u][s]));
        AL_UNROLL
        for (int i = 3; i >= 0; --i) {
          if (s + i < u) y[s + i] = fmaf(weight, products[i], y[s + i]);
        }
      }
    }
  }
};

// The first of two passes: every chunk of every prompt at once, saved to global memory.
template <class X, bool kPerChannel, class Products, int kResidentBlocks>
struct SaveChunks {
  using Prepare = PrepareChunk<X, kPerChannel, Products>;
  using Prepared = typename Prepare::Prepared;
  static_assert(sizeof(Prepared) == saved_chunk_bytes(kPerChannel));

  static constexpr int kThreads = kGroupThreads, kMinBlocks = kResidentBlocks;
  // The next chunk's copies run beside a solve, unless they would wait in registers.
  static constexpr bool kCopiesAhead = stages_for(1) > 1;

  struct ScratchAndInputs : Prepare::Scratch {
    alignas(1024) QueriesAndKeys<X> inputs;
  };
  using Shared = std::conditional_t<kPerChannel, typename Prepare::Scratch, ScratchAndInputs>;

  // Draws a chunk's inputs into L2. A token has a thread for each line of its key and its query.
  static AL_DEVICE void prefetch(const DeltaRuleParams& p, TokenRange tokens, int head) {
    const int token = tokens.first + threadIdx.x / 4, line = threadIdx.x % 4;
    if (int(threadIdx.x / 4) >= tokens.count) return;
    const auto draw = [&](const char* row, int at, int bytes) {
      if (at < bytes) expect_read(row + at);
    };
    const int key_head = p.group.div(head);
    draw(line < 2 ? p.k.at(token, key_head) : p.q.at(token, key_head), line % 2 * 128,
         2 * p.key_dim);
    draw(p.g.at(token, head), line * 128, p.key_dim << (p.g.dtype == DType::kF32 ? 2 : 1));
  }

  static AL_DEVICE void run(const DeltaRuleParams& p, Shared& shared) {
    const ChunkPlan::Counts counts = *p.plan.counts;
    const int items = counts.is_fused ? 0 : counts.chunks * p.value_heads.divisor;
    const auto tokens_of = [&](int item) {
      return p.plan.chunks[p.value_heads.div(min(item, items - 1))];
    };
    const auto head_of = [&](int item) { return p.value_heads.divmod(item).remainder; };
    if (int(blockIdx.x) >= items) return;
    const auto copy = [&](TokenRange tokens, int item) {
      Copies<Prepare::kPieces, false> copies;
      Prepare::for_pieces(p, tokens, head_of(item), shared.inputs, shared, starting(copies));
      Prepare::for_pieces(p, tokens, head_of(item), shared.inputs, shared, landing(copies));
    };
    TokenRange tokens = tokens_of(blockIdx.x), next = tokens_of(blockIdx.x + gridDim.x);
    if (kCopiesAhead) copy(tokens, blockIdx.x);
    auto fetched = Prepare::fetch(p, tokens, head_of(blockIdx.x));
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
      if (!kCopiesAhead) copy(tokens, item);
      const int following = item + gridDim.x;
      const auto scalars = fetched;
      tokens = next;
      await_all_copies();
      if (!kPerChannel) Products::publish_writes();
      sync_block();
      if (kPerChannel && following < items) prefetch(p, tokens, head_of(following));
      fetched = Prepare::fetch(p, tokens, head_of(following));
      next = tokens_of(following + gridDim.x);
      const auto start_next = [&] {
        if (kCopiesAhead && following < items) copy(tokens, following);
      };
      Prepare::run(
          p, scalars, shared.inputs, shared, reinterpret_cast<Prepared*>(p.saved)[item],
          [] { sync_block(); }, start_next);
    }
  }

  static void launch(const DeltaRuleParams& p, const Stream& stream) {
    const int64_t items = int64_t{p.plan.max_chunks} * p.value_heads.divisor;
    launch_kernel<SaveChunks>({std::min<int64_t>(items, kMinBlocks * stream.compute_units)}, p,
                              stream);
  }
};

}  // namespace aiter_like
