// Turns 32 tokens of one value head into a Chunk. 128 threads do it together, in three steps:
//
//   1. the products of each token's key and query with the earlier keys, decayed in between
//   2. a triangular solve in fp32, with a thread for each row of the two halves of `mix`
//   3. with a gate for each channel, the decayed queries and keys
//
// No factor is ever above 1, so no gate is too strong. A gate for each head scales the products
// afterwards. Gates for each channel must go into the operands. There, two tokens meet at the level
// of a binary tree where they part, and each is decayed up to the boundary between them.
#pragma once

#include <algorithm>

#include "chunk.h"
#include "kernels/common/scan.h"
#include "values.h"

namespace aiter_like {

template <class X, bool kPerChannel>
struct PrepareChunk {
  using F = Fragment<X>;
  using Result = Chunk<X, kPerChannel>;
  using Pieces = TilePieces<X, kMaxKeyDim, kGroupThreads>;

  static constexpr int kWaves = kGroupThreads / kWaveSize, kHalf = kChunkTokens / 2, kLevels = 5;
  static constexpr int kPitch = kChunkTokens + 4;  // spreads rows over banks

  // The later tokens' keys, their queries, and the earlier tokens' keys: 16 rows of each.
  using Level = SwizzledTile<X, 3 * kHalf, kMaxKeyDim>;

  struct Products {
    alignas(16) float with_keys[2][kChunkTokens][kPitch];  // [of keys, of queries][later][earlier]
    float squares[2][kChunkTokens];                        // of keys, of queries
    float beta[kChunkTokens];
    float log_decay[kPerChannel ? 2 * kMaxKeyDim : kChunkTokens];  // of each half; up to a token
  };
  struct ProductsAndLevels : Products {
    Level levels[2];
  };
  using Scratch = std::conditional_t<kPerChannel, ProductsAndLevels, Products>;

  // With a gate for each channel, a thread has two channels of half of the tokens.
  static constexpr int kGates = kPerChannel ? 2 : 1, kGateTokens = kPerChannel ? kHalf : 1;

  // A block's second group counts from its middle, so that the two solve on different schedulers.
  static AL_DEVICE int thread() {
    return (threadIdx.x ^ threadIdx.x / kGroupThreads * 64) % kGroupThreads;
  }
  static AL_DEVICE int wave() { return uniform(thread() / kWaveSize); }
  static AL_DEVICE int half() { return thread() / 64; }
  static AL_DEVICE int channel() { return kPerChannel ? thread() % 64 * 2 : 0; }
  static AL_DEVICE int gate_token(int i) {
    return kPerChannel ? half() * kHalf + i : thread() % kChunkTokens;
  }

  struct Inputs {
    Array<Packed<X, 8>, Pieces::kCount> q, k;
    Array<PendingFloats<X, kGates>, kGateTokens> g;
    PendingFloats<X, kGates> bias;
    PendingFloats<X, 1> beta, a_log;
    int tokens;
  };

  static AL_DEVICE Inputs fetch(const DeltaRuleParams& p, TokenRange tokens, int head) {
    Inputs in{.tokens = tokens.count};
    const int key_head = p.group.div(head), token = thread() % kChunkTokens;
    AL_UNROLL
    for (int i = 0; i < Pieces::kCount; ++i) {
      if (Pieces::row(i) >= tokens.count || Pieces::column() >= p.key_dim) continue;
      in.q[i] = load<8>(p.q.at<X>(tokens.first + Pieces::row(i), key_head) + Pieces::column());
      in.k[i] = load<8>(p.k.at<X>(tokens.first + Pieces::row(i), key_head) + Pieces::column());
    }
    if (channel() < p.key_dim) {
      const char* g = p.g.at(tokens.first + gate_token(0), head);
      AL_UNROLL
      for (int i = 0; i < kGateTokens; ++i, g += p.g.byte_stride[0]) {
        if (gate_token(i) < tokens.count) in.g[i].fetch(g, channel(), p.g.dtype);
      }
      if (p.bias) in.bias.fetch(p.bias.at(head), channel(), p.bias.dtype);
    }
    if (p.a_log) in.a_log.fetch(p.a_log.at(head), 0, p.a_log.dtype);
    if (token < tokens.count) in.beta.fetch(p.beta.at(tokens.first + token, head), 0, p.beta.dtype);
    return in;
  }

  // `sync` joins the 128 threads. One more must come before `chunk` is read or `scratch` reused.
  static AL_DEVICE void run(const DeltaRuleParams& p, const Inputs& in, Result& chunk,
                            Scratch& scratch, auto sync) {
    AL_UNROLL
    for (int i = 0; i < Pieces::kCount; ++i) {
      store(Pieces::place(chunk.q, i), in.q[i]);
      store(Pieces::place(chunk.k[0], i), in.k[i]);
    }
    if (thread() < kChunkTokens)
      scratch.beta[thread()] = activated_beta(p, in.beta.get(p.beta.dtype)[0]);
    const auto logs = gate_logs(p, in);
    if constexpr (kPerChannel) {
      sync();
      multiply_by_levels(logs, chunk, scratch, sync);
    } else {
      // A decay of 2^-128 is 0 already, and the differences of smaller sums would lose their bits.
      const float log = logs[0] < -128 ? -128 : logs[0];
      const float total = wave_prefix_sum<kChunkTokens>(log).before + log;
      if (thread() < kChunkTokens) scratch.log_decay[thread()] = total;
      sync();
      multiply_whole(chunk, scratch);
    }
    sync();
    if (uniform(half()) == 0) solve(p, chunk, scratch);
  }

 private:
  static AL_DEVICE Floats<kGateTokens * kGates> gate_logs(const DeltaRuleParams& p,
                                                          const Inputs& in) {
    Floats<kGateTokens * kGates> logs;
    const Floats<kGates> bias = in.bias.get(p.bias.dtype);
    AL_UNROLL
    for (int i = 0; i < kGateTokens * kGates; ++i)
      logs[i] = in.g[i / kGates].get(p.g.dtype)[i % kGates] + bias[i % kGates];
    logs = log2_decays(p, logs, in.a_log.get(p.a_log.dtype)[0]);
    if (in.tokens < kChunkTokens) {
      AL_UNROLL
      for (int i = 0; i < kGateTokens * kGates; ++i)
        logs[i] = gate_token(i / kGates) < in.tokens ? logs[i] : 0;
    }
    return logs;
  }

  // Calls `f(i, j, product)` for rows i of `a` and j of `b`, each counted from its first.
  static AL_DEVICE void for_products(const auto& a, int a_row, const auto& b, int b_row, auto f) {
    typename F::template Sums<16> sums{};
    AL_UNROLL
    for (int c = 0; c < kMaxKeyDim; c += 16)
      F::multiply(sums, 0, F::load(a, a_row, c), F::load(b, b_row, c));
    AL_UNROLL
    for (int i = 0; i < F::kLaneRows * 4; ++i)
      f(F::row(i / 4), F::column(i % 4), sums[i / 4][i % 4]);
  }

  // A wave has 16 keys or queries. It takes their squares, and their products with earlier keys.
  static AL_DEVICE void for_undecayed_products(const Result& chunk, Scratch& scratch, auto f) {
    AL_NO_UNROLL
    for (int job = wave(); job < 4; job += kWaves) {
      const int is_query = job % 2, first = job / 2 * kHalf;
      const auto& rows = is_query ? chunk.q : chunk.k[0];
      typename F::template Sums<48> sums{};
      AL_UNROLL
      for (int c = 0; c < kMaxKeyDim; c += 16) {
        const auto a = F::load(rows, first, c);
        F::multiply(sums, 0, a, a);
        F::multiply(sums, 1, a, F::load(chunk.k[0], first, c));
        if (!kPerChannel) F::multiply(sums, 2, a, F::load(chunk.k[0], kHalf - first, c));
      }
      AL_UNROLL
      for (int e = 0; e < F::kLaneRows * 4; ++e) {
        const int r = e / 4, i = e % 4, token = first + F::row(r);
        if (F::row(r) == F::column(i)) scratch.squares[is_query][token] = sums[r][i];
        f(is_query, token, first + F::column(i), sums[r][4 + i]);
        if (!kPerChannel) f(is_query, token, kHalf - first + F::column(i), sums[r][8 + i]);
      }
    }
  }

  static AL_DEVICE void multiply_whole(const Result& chunk, Scratch& scratch) {
    for_undecayed_products(chunk, scratch, [&](int is_query, int t, int s, float product) {
      scratch.with_keys[is_query][t][s] =
          product * fast_exp2(scratch.log_decay[t] - scratch.log_decay[s]);
    });
  }

  // At a level, spans of 2^level tokens are paired. Tokens of the later span of a pair are decayed
  // from its start, and those of the earlier span to its end. Joining the two makes the next level.
  static AL_DEVICE void multiply_by_levels(const Floats<2 * kHalf>& logs, Result& chunk,
                                           Scratch& scratch, auto sync) {
    for_undecayed_products(chunk, scratch, [&](int is_query, int t, int s, float product) {
      if (t == s) scratch.with_keys[is_query][t][s] = product;
    });
    Array<Floats<2>, kHalf> query, key, written, decay;  // decay[t] is that of the span from t on
    Floats<2> log_total{};
    AL_UNROLL
    for (int t = 0; t < kHalf; ++t) {
      log_total = log_total + Floats<2>{logs[2 * t], logs[2 * t + 1]};
      decay[t] = {fast_exp2(logs[2 * t]), fast_exp2(logs[2 * t + 1])};
      written[t] = widen(load<2>(own_half(chunk.k[0], kHalf, t)));
      key[t] = written[t] * decay[t];
      query[t] = widen(load<2>(own_half(chunk.q, kHalf, t))) * decay[t];
    }
    store(&scratch.log_decay[half() * kMaxKeyDim + channel()], narrow<float>(log_total));

    AL_UNROLL
    for (int level = 0; level < kLevels - 1; ++level) {
      Level& operands = scratch.levels[level % 2];
      const int span = 1 << level;
      AL_UNROLL
      for (int i = 0; i < kHalf / 2; ++i) {
        const int start = i / span * 2 * span, early = start + i % span, late = early + span;
        store(own_half(operands, kHalf / 2, i), narrow<X>(key[late]));
        store(own_half(operands, kHalf / 2, kHalf + i), narrow<X>(query[late]));
        store(own_half(operands, kHalf / 2, 2 * kHalf + i), narrow<X>(written[early]));
        key[late] = key[late] * decay[start], query[late] = query[late] * decay[start];
        written[early] = written[early] * decay[start + span];
        if (i % span == span - 1) decay[start] = decay[start] * decay[start + span];
      }
      sync();
      multiply_level(level, operands, scratch);
    }

    // The last level pairs the halves.
    Level& operands = scratch.levels[0];
    const Floats<2> log_other =
        widen(load<2>(&scratch.log_decay[!half() * kMaxKeyDim + channel()]));
    const Floats<2> other{fast_exp2(log_other[0]), fast_exp2(log_other[1])};
    if (uniform(half())) {
      AL_UNROLL
      for (int t = 0; t < kHalf; ++t) {
        store(operands.at(t, channel()), narrow<X>(key[t]));
        store(operands.at(kHalf + t, channel()), narrow<X>(query[t]));
        key[t] = key[t] * other, query[t] = query[t] * other;
      }
    } else {
      AL_UNROLL
      for (int t = 0; t < kHalf; ++t) {
        store(operands.at(2 * kHalf + t, channel()), narrow<X>(written[t]));
        written[t] = written[t] * other;
      }
      AL_UNROLL
      for (int c = 0; c < 2; ++c)
        chunk.decay[channel() + c] = fast_exp2(log_total[c] + log_other[c]);
    }
    AL_UNROLL
    for (int t = 0; t < kHalf; ++t) {
      store(own_half(chunk.q, kHalf, t), narrow<X>(query[t]));
      store(own_half(chunk.k[0], kHalf, t), narrow<X>(key[t]));
      store(own_half(chunk.k[1], kHalf, t), narrow<X>(written[t]));
    }
    sync();
    multiply_level(kLevels - 1, operands, scratch);
  }

  // This thread's channels of a row. The second half's rows are `apart` rows further on.
  static AL_DEVICE X* own_half(auto& tile, int apart, int row) {
    return tile.at(row, channel()) + half() * apart * 64;
  }

  // One wave has the keys and one the queries. The others go on to the next level.
  static AL_DEVICE void multiply_level(int level, const Level& operands, Scratch& scratch) {
    const int is_query = (wave() + 2 * level + 2) % kWaves;
    if (is_query > 1) return;
    for_products(operands, is_query * kHalf, operands, 2 * kHalf, [&](int i, int j, float product) {
      const int start = i >> level << level;
      if (i >> level == j >> level)
        scratch.with_keys[is_query][start + i + (1 << level)][start + j] = product;
    });
  }

  // With A the keys' products below the diagonal, and D the betas over the keys' squares, a thread
  // solves y (I + D A) = b by back substitution. b is a row of I, or of the queries' products.
  static AL_DEVICE void solve(const DeltaRuleParams& p, Result& chunk, const Scratch& scratch) {
    const int t = thread() % kChunkTokens, is_query = thread() / kChunkTokens;
    const float key_factor = norm_factor(p, scratch.squares[0][t]);
    const float query_factor = p.scale * norm_factor(p, scratch.squares[1][t]);
    const float gain = scratch.beta[t] * key_factor, diagonal = gain * key_factor;
    float from_start = 1, to_end = 1;
    if constexpr (!kPerChannel) {
      from_start = fast_exp2(scratch.log_decay[t]);
      to_end = fast_exp2(scratch.log_decay[kChunkTokens - 1] - scratch.log_decay[t]);
      if (thread() == kChunkTokens - 1) chunk.decay[0] = from_start;
    }
    (is_query ? chunk.query_factor : chunk.key_factor)[t] =
        from_start * (is_query ? query_factor : key_factor);

    Floats<kChunkTokens> y;
    AL_UNROLL
    for (int s = 0; s < kChunkTokens; s += 4) {
      const Floats<4> products = widen(load<4>(&scratch.with_keys[1][t][s]));
      AL_UNROLL
      for (int i = 0; i < 4; ++i) {
        y[s + i] = is_query     ? (s + i <= t ? products[i] * query_factor : 0)
                   : s + i == t ? to_end
                                : 0;
      }
    }
    AL_UNROLL
    for (int u = kChunkTokens - 1; u >= 0; --u) {
      const float weight = -y[u] * shuffle(diagonal, u);
      y[u] *= shuffle(gain, u);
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
    const auto pieces = bit_cast<Array<Packed<X, 8>, kChunkTokens / 8>>(narrow<X>(y));
    AL_UNROLL
    for (int i = 0; i < kChunkTokens / 8; ++i)
      store(chunk.mix.at(t, is_query * kChunkTokens + 8 * i), pieces[i]);
  }
};

// The first of two passes: every chunk of every prompt at once, saved to global memory.
template <class X, bool kPerChannel, int kResidentBlocks>
struct SaveChunks {
  using Prepare = PrepareChunk<X, kPerChannel>;
  static constexpr int kThreads = kGroupThreads, kMinBlocks = kResidentBlocks;

  struct Shared {
    Chunk<X, kPerChannel> chunk;
    typename Prepare::Scratch scratch;
  };

  static AL_DEVICE void run(const DeltaRuleParams& p, Shared& shared) {
    constexpr int kBytes = saved_chunk_bytes(kPerChannel);
    const ChunkPlan::Counts counts = *p.plan.counts;
    if (counts.is_fused) return;
    for (int item = blockIdx.x; item < counts.chunks * p.value_heads.divisor; item += gridDim.x) {
      const auto [index, head] = p.value_heads.divmod(item);
      const auto inputs = Prepare::fetch(p, p.plan.chunks[index], head);
      sync_block();
      Prepare::run(p, inputs, shared.chunk, shared.scratch, [] { sync_block(); });
      sync_block();
      char* const to = p.saved + int64_t{item} * kBytes;
      AL_UNROLL
      for (int i = 0; i < ceil_div(kBytes, 16 * kThreads); ++i) {
        const int at = (i * kThreads + threadIdx.x) * 16;
        if (at < kBytes) store(to + at, load<16>(shared.chunk.saved() + at));
      }
    }
  }

  static void launch(const DeltaRuleParams& p, const Stream& stream) {
    const int64_t items = int64_t{p.plan.max_chunks} * p.value_heads.divisor;
    launch_kernel<SaveChunks>({std::min<int64_t>(items, kMinBlocks * stream.compute_units)}, p,
                              stream);
  }
};

}  // namespace aiter_like
