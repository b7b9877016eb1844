// A chunk's products under a gate for each head, which scales them afterwards.
#pragma once

#include "chunk.h"
#include "kernels/common/scan.h"
#include "values.h"

namespace aiter_like {

template <class X, class Products>
struct HeadGates {
  using F = Fragment<X>;
  using Parameters = PendingGate<X, 1>;

  static constexpr int kPieces = sizeof(QueriesAndKeys<X>) / 16 / kGroupThreads;

  struct Scratch : KeyProducts {
    // Up to each token. Each wave has a copy, and the solve reads the first.
    alignas(16) float log_decay[kGroupWaves][kChunkTokens];
  };

  static AL_DEVICE Parameters fetch_parameters(const DeltaRuleParams& p, int head) {
    return Parameters::fetch(p, head, 0);
  }

  static AL_DEVICE void for_pieces(const DeltaRuleParams& p, TokenRange tokens, int head,
                                   QueriesAndKeys<X>& inputs, Scratch&, auto f) {
    for_pieces_of_keys<X, kGroupThreads>(p, tokens, head, 0, inputs, f);
  }

  // Up to this lane's token.
  static AL_DEVICE float log2_decay(const DeltaRuleParams& p, const auto& scalars) {
    float log = scalars.parameters.log2_decays(p, scalars.g.get(p.g.dtype))[0];
    // A decay of 2^-128 is 0 already, and the differences of smaller sums would lose their bits.
    log = lane_id() % kChunkTokens >= scalars.tokens ? 0 : log < -128 ? -128 : log;
    return wave_prefix_sum<kChunkTokens>(log).before + log;
  }

  static AL_DEVICE void multiply(const DeltaRuleParams& p, const auto& scalars, int wave,
                                 const QueriesAndKeys<X>& inputs, Scratch& scratch, auto&, auto) {
    decayed_products(wave, inputs, scratch, scratch.log_decay[wave], [&] {
      scratch.log_decay[wave][lane_id() % kChunkTokens] = log2_decay(p, scalars);
      sync_wave();
    });
  }

  // A wave has 16 keys or queries. It takes their squares, and their products with all keys.
  // `first_step` is called while the products run, and before `log_decay` is read.
  static AL_DEVICE void decayed_products(int wave, const QueriesAndKeys<X>& inputs,
                                         Scratch& scratch, const float* log_decay,
                                         auto first_step) {
    const int is_query = wave / 2, first = wave % 2 * 16;
    typename F::template Sums<kChunkTokens> decays;
    auto [products, squares] = Products::of_inputs(inputs, wave, [&] {
      first_step();
      const auto earlier = by_column<F, kChunkTokens>(log_decay);
      AL_UNROLL
      for (int r = 0; r < F::kLaneRows; ++r) {
        const float later = log_decay[first + F::row(r)];
        AL_UNROLL
        for (int i = 0; i < kChunkTokens / 4; ++i) decays[r][i] = fast_exp2(later - earlier[i]);
      }
    });
    AL_UNROLL
    for (int r = 0; r < F::kLaneRows; ++r) products[r] = products[r] * decays[r];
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
