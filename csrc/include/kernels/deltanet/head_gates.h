// A chunk's products under a gate for each head, which scales them afterwards.
#pragma once

#include "chunk.h"
#include "kernels/common/scan.h"
#include "values.h"

namespace aiter_like {

template <class X>
struct HeadGates {
  using F = Fragment<X>;
  using Parameters = PendingGate<X, 1>;

  static constexpr int kPieces = sizeof(QueriesAndKeys<X>) / 16 / kGroupThreads;

  struct Scratch : KeyProducts {
    alignas(
        16) float log_decay[kGroupWaves][kChunkTokens];  // up to each token: a copy for each wave
  };

  static AL_DEVICE Parameters fetch_parameters(const DeltaRuleParams& p, int head) {
    return Parameters::fetch(p, head, 0);
  }

  template <int kThreads = kGroupThreads>
  static AL_DEVICE void for_pieces(const DeltaRuleParams& p, TokenRange tokens, int head,
                                   QueriesAndKeys<X>& inputs, Scratch&, auto f) {
    for_pieces_of_keys<X, kThreads>(p, tokens, head, 0, inputs, f);
  }

  // A wave has 16 keys or queries. It takes their squares, and their products with all keys.
  static AL_DEVICE void multiply(const DeltaRuleParams& p, const auto& scalars, int wave,
                                 const QueriesAndKeys<X>& inputs, Scratch& scratch, auto&, auto) {
    const int is_query = wave % 2, first = wave / 2 * 16, token = lane_id() % kChunkTokens;
    float log = scalars.parameters.log2_decays(p, scalars.g.get(p.g.dtype))[0];
    // A decay of 2^-128 is 0 already, and the differences of smaller sums would lose their bits.
    log = token >= scalars.tokens ? 0 : log < -128 ? -128 : log;

    typename F::template Sums<kChunkTokens> products{};
    typename F::template Sums<16> squares{};
    AL_UNROLL
    for (int c = 0; c < kMaxKeyDim; c += 16) {
      const auto a = F::load(inputs, is_query * kChunkTokens + first, c);
      F::multiply(squares, 0, a, F::as_right(a));
      F::multiply(products, 0, a, F::load_right(inputs, 0, c));
      F::multiply(products, 1, a, F::load_right(inputs, 16, c));
    }
    float* const log_decay = scratch.log_decay[wave];
    log_decay[token] = wave_prefix_sum<kChunkTokens>(log).before + log;
    sync_wave();

    const auto earlier = by_column<F, kChunkTokens>(log_decay);
    AL_UNROLL
    for (int r = 0; r < F::kLaneRows; ++r) {
      const float later = log_decay[first + F::row(r)];
      AL_UNROLL
      for (int i = 0; i < kChunkTokens / 4; ++i) products[r][i] *= fast_exp2(later - earlier[i]);
    }
    const auto runs =
        bit_cast<Array<Array<Packed<float, F::kRun>, 8 / F::kRun>, F::kLaneRows>>(products);
    AL_UNROLL
    for (int r = 0; r < F::kLaneRows; ++r) {
      const int t = first + F::row(r);
      AL_UNROLL
      for (int i = 0; i < kChunkTokens / 4; i += F::kRun)
        store(&scratch.with_keys[is_query][t][F::column(i)], runs[r][i / F::kRun]);
      AL_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (F::row(r) == F::column(i)) scratch.squares[is_query][t] = squares[r][i];
      }
    }
  }
};

}  // namespace aiter_like
