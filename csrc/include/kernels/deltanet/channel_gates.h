// A chunk's products under a gate for each channel, which must go into the operands.
//
// Two tokens meet at the level of a binary tree where they part. At a level, spans of 2^level
// tokens are paired. Tokens of the later span are decayed from its start, and those of the earlier
// span to its end. Joining the two spans makes the next level, and the last gives the Chunk.
//
// A wave has 8 tokens, and a lane a few channels of them. So three levels stay within the wave.
#pragma once

#include "chunk.h"
#include "values.h"

namespace aiter_like {

template <class X>
struct ChannelGates {
  using F = Fragment<X>;
  using Sums = typename F::template Sums<16>;

  static constexpr int kTokens = kChunkTokens / kGroupWaves, kChannels = kMaxKeyDim / kWaveSize;
  static constexpr int kOwnLevels = 3;
  static constexpr int kKeyPieces = sizeof(QueriesAndKeys<X>) / 16 / kGroupThreads;
  static constexpr int kPieces = 2 * kKeyPieces;

  using Parameters = PendingGate<X, kChannels>;
  using Run = Floats<kChannels>;

  using Tile = SwizzledTile<X, 16, kMaxKeyDim>;

  struct Scratch : KeyProducts {
    alignas(16) float log_decay[kGroupWaves][kMaxKeyDim];  // over a wave's tokens
    union {
      QueriesAndKeys<X> inputs;
      Tile own[kGroupWaves];
    };
    union {
      alignas(16) float gates[kChunkTokens][kMaxKeyDim];  // or X, in the first half of each row
      Tile more[3];
    };

    // Each of the two levels between waves has two waves' later keys with their queries, and two
    // waves' earlier keys. A wave puts the first that it has in its own tile.
    AL_DEVICE Tile& later(int level, int slot) {
      return level && slot ? more[0] : own[1 + level + 2 * slot];
    }
    AL_DEVICE Tile& earlier(int level) { return more[1 + level]; }
  };

  static AL_DEVICE int channel() { return lane_id() * kChannels; }

  static AL_DEVICE Parameters fetch_parameters(const DeltaRuleParams& p, int head) {
    return Parameters::fetch(p, head, min(channel(), p.key_dim - kChannels));
  }

  template <int kThreads = kGroupThreads>
  static AL_DEVICE void for_pieces(const DeltaRuleParams& p, TokenRange tokens, int head,
                                   QueriesAndKeys<X>& inputs, Scratch& scratch, auto f) {
    for_pieces_of_keys<X, kThreads>(p, tokens, head, 0, inputs, f);
    const auto place = [&](int row, int byte) { return scratch.gates[row] + byte / 4; };
    if (p.g.dtype == DType::kF32)
      RowPieces<4 * kMaxKeyDim, kThreads>::for_each(p.g, tokens, head, 0, 4 * p.key_dim, kKeyPieces,
                                                    place, f);
    else
      RowPieces<2 * kMaxKeyDim, kThreads>::for_each(p.g, tokens, head, 0, 2 * p.key_dim, kKeyPieces,
                                                    place, f);
  }

  static AL_DEVICE void multiply(const DeltaRuleParams& p, const auto& scalars, int wave,
                                 const QueriesAndKeys<X>& inputs, Scratch& scratch,
                                 Chunk<X, true>& out, auto sync) {
    const int first = wave * kTokens;
    Array<Packed<X, kChannels>, kTokens> q, k;
    AL_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      q[t] = load<kChannels>(place(inputs, kChunkTokens + first, t));
      k[t] = load<kChannels>(place(inputs, first, t));
    }
    const auto logs =
        gate_logs(p, scalars.parameters, scratch.gates + first, scalars.tokens - first);
    Run log_total = logs[0];
    AL_UNROLL
    for (int t = 1; t < kTokens; ++t) log_total = log_total + logs[t];
    store(scratch.log_decay[wave] + channel(), narrow<float>(log_total));
    sync();

    auto& own = scratch.own[wave];
    Array<Run, kTokens> query, key, written, decay;  // decay[t] is that of the span from t on
    AL_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      store(place(own, 0, t), k[t]), store(place(own, kTokens, t), q[t]);
      decay[t] = exp2_of(logs[t]);
      written[t] = widen(k[t]), key[t] = written[t] * decay[t], query[t] = widen(q[t]) * decay[t];
    }
    const Sums undecayed = own_products(own);
    for_entries([&](int r, int i, int row, int column) {
      const int t = first + row % kTokens;
      if (row == column) scratch.squares[row / kTokens][t] = undecayed[r][i];
      if (row == column + kTokens) scratch.with_keys[1][t][t] = undecayed[r][i];
    });

    // A level's 4 later keys, their queries, and the 4 earlier keys.
    Array<Sums, kOwnLevels> sums;
    AL_UNROLL
    for (int level = 0; level < kOwnLevels; ++level) {
      const int span = 1 << level;
      AL_UNROLL
      for (int i = 0; i < kTokens / 2; ++i) {
        const int start = i / span * 2 * span, early = start + i % span, late = early + span;
        store(place(own, 0, i), narrow<X>(key[late]));
        store(place(own, 0, 4 + i), narrow<X>(query[late]));
        store(place(own, kTokens, i), narrow<X>(written[early]));
        key[late] = key[late] * decay[start], query[late] = query[late] * decay[start];
        written[early] = written[early] * decay[start + span];
        if (i % span == span - 1) decay[start] = decay[start] * decay[start + span];
      }
      sums[level] = own_products(own);
    }

    for_entries([&](int r, int i, int row, int column) {
      if (row >= kTokens || column < kTokens) return;
      AL_UNROLL
      for (int level = 0; level < kOwnLevels; ++level) {
        const int late = row % 4, early = column - kTokens,
                  start = first + (late >> level << level);
        if (late >> level == early >> level)
          scratch.with_keys[row / 4][start + late + (1 << level)][start + early] =
              sums[level][r][i];
      }
    });

    const auto log_of = [&](int w) {
      return widen(load<kChannels>(scratch.log_decay[w] + channel()));
    };
    const Run log_others[] = {log_of(wave ^ 1), log_of(wave ^ 2) + log_of(wave ^ 3)};
    AL_UNROLL
    for (int level = 0; level < 2; ++level) {
      const Run other = exp2_of(log_others[level]);
      const int slot = level ? wave % 2 : wave / 2;
      if (wave >> level & 1) {
        store_rows(scratch.later(level, slot), 0, key);
        store_rows(scratch.later(level, slot), kTokens, query);
        AL_UNROLL
        for (int t = 0; t < kTokens; ++t) key[t] = key[t] * other, query[t] = query[t] * other;
      } else {
        store_rows(scratch.earlier(level), kTokens * slot, written);
        AL_UNROLL
        for (int t = 0; t < kTokens; ++t) written[t] = written[t] * other;
      }
    }
    sync();

    const int level = wave / 2, slot = wave % 2;
    Sums between{};
    AL_UNROLL
    for (int c = 0; c < kMaxKeyDim; c += 16) {
      F::multiply(between, 0, F::load(scratch.later(level, slot), 0, c),
                  F::load_right(scratch.earlier(level), 0, c));
    }
    store_rows(out.inputs, kChunkTokens + first, query);
    store_rows(out.inputs, first, key);
    store_rows(out.written, first, written);
    if (wave == 0) {
      const Run whole = exp2_of(log_of(0) + log_of(1) + log_of(2) + log_of(3));
      store(out.mixing.decay + channel(), narrow<float>(whole));
    }
    for_entries([&](int r, int i, int row, int column) {
      const int t = (level ? 2 + slot : 1 + 2 * slot) * kTokens + row % kTokens;
      if (level || column / kTokens == slot)
        scratch.with_keys[row / kTokens][t][column + (level ? 0 : slot * kTokens)] = between[r][i];
    });
  }

 private:
  // This lane's channels of row `first + t`, where `first` is a multiple of 8.
  static AL_DEVICE auto place(auto& tile, int first, int t) {
    return tile.at(t, channel()) + first * 64;
  }

  static AL_DEVICE void store_rows(auto& tile, int first, const Array<Run, kTokens>& rows) {
    AL_UNROLL
    for (int t = 0; t < kTokens; ++t) store(place(tile, first, t), narrow<X>(rows[t]));
  }

  // Calls `f(r, i, row, column)` for each of this lane's sums[r][i].
  static AL_DEVICE void for_entries(auto f) {
    AL_UNROLL
    for (int e = 0; e < F::kLaneRows * 4; ++e) f(e / 4, e % 4, F::row(e / 4), F::column(e % 4));
  }

  static AL_DEVICE Run exp2_of(Run logs) {
    AL_UNROLL
    for (int c = 0; c < kChannels; ++c) logs[c] = fast_exp2(logs[c]);
    return logs;
  }

  static AL_DEVICE Array<Run, kTokens> gate_logs(const DeltaRuleParams& p,
                                                 const Parameters& parameters,
                                                 const float (*gates)[kMaxKeyDim], int tokens) {
    Array<Run, kTokens> g;
    const auto read = [&]<class G>(G) {
      AL_UNROLL
      for (int t = 0; t < kTokens; ++t)
        g[t] = widen(load<kChannels>(reinterpret_cast<const G*>(gates[t]) + channel()));
    };
    p.g.dtype == DType::kF32 ? read(float{}) : read(X{});
    g = bit_cast<decltype(g)>(parameters.log2_decays(p, bit_cast<Floats<kTokens * kChannels>>(g)));
    if (tokens >= kTokens) return g;
    AL_UNROLL
    for (int i = 0; i < kTokens * kChannels; ++i)
      g[i / kChannels][i % kChannels] =
          i / kChannels < tokens ? g[i / kChannels][i % kChannels] : 0;
    return g;
  }

  // Of a wave's 16 rows with themselves.
  static AL_DEVICE Sums own_products(const auto& own) {
    Sums sums{};
    sync_wave();
    AL_UNROLL
    for (int c = 0; c < kMaxKeyDim; c += 16) {
      const auto rows = F::load(own, 0, c);
      F::multiply(sums, 0, rows, F::as_right(rows));
    }
    sync_wave();
    return sums;
  }
};

}  // namespace aiter_like
