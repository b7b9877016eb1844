// Attention's two products for 16 query rows and 32 keys, on MFMA. cuda/platform/matrix.h is its
// twin. Operands are rows of LDS, kPitch elements apart.
//
// Both products are computed transposed, keys by queries and columns by queries. That keeps a query
// in lanes l, l + 16, l + 32 and l + 48 throughout, and leaves the scores just where the second
// product wants P.
#pragma once

#include <mfma.h>

#include "banks.h"
#include "kernels/common/packed.h"
#include "kernels/common/reduce.h"

namespace aiter_like {

// Four fp8 values in the hardware's own format, which fp16 holds exactly.
AL_DEVICE Packed<fp16, 4> native_e4m3_to_fp16(uint32_t quantized) {
  return {amdgcn::e4m3_pair_to_fp16<false>(quantized), amdgcn::e4m3_pair_to_fp16<true>(quantized)};
}

// A lane's terms in the quickest MFMA for X.
template <class X>
constexpr int kMfmaTerms = (AL_ARCH != 950   ? 8
                            : sizeof(X) == 1 ? 32
                                             : 16) /
                           sizeof(X);

// A step is 16 bytes in each lane, and gfx950's quickest fp8 MFMA takes two.
template <class X>
constexpr int kJoinedSteps = ceil_div(kMfmaTerms<X> * int(sizeof(X)), 16);

template <class X>
AL_DEVICE auto joined_steps(auto step) {
  Array<decltype(step(0)), kJoinedSteps<X>> steps;
  AL_UNROLL
  for (int s = 0; s < kJoinedSteps<X>; ++s) steps[s] = step(s);
  return bit_cast<Packed<X, sizeof steps / sizeof(X)>>(steps);
}

// c += a b, for kTerms terms in each lane. Which lane holds which term is free, so long as a and b
// agree.
template <class X, int kTerms, int kSums>
AL_DEVICE Floats<kSums> multiply(const Packed<X, kTerms>& a, const Packed<X, kTerms>& b,
                                 Floats<kSums> c) {
  constexpr int kAtOnce = kTerms % kMfmaTerms<X> == 0 ? kMfmaTerms<X> : 8 / sizeof(X);
  using Operands = Array<Array<uint32_t, Packed<X, kAtOnce>::kWords>, kTerms / kAtOnce>;
  AL_UNROLL
  for (int i = 0; i < kTerms / kAtOnce; ++i) {
    c = amdgcn::mfma(X{}, bit_cast<Operands>(a)[i], bit_cast<Operands>(b)[i], c);
  }
  return c;
}

#if AL_ARCH == 950
// Two transposing reads, `apart` elements apart.
template <class X>
AL_DEVICE Packed<X, 8> read_column(const X* first, int apart) {
  return bit_cast<Packed<X, 8>>(Array<Array<uint32_t, 2>, 2>{
      amdgcn::read_transposed(first), amdgcn::read_transposed(first + apart)});
}
#endif

// Value t of two runs, side by side.
template <class X, int kRun>
AL_DEVICE uint32_t pair_of(const Packed<X, kRun>& low, const Packed<X, kRun>& high, int t) {
  return permute_bytes(high.word[t / 2], low.word[t / 2], t % 2 ? 0x07060302 : 0x05040100);
}

// Value t of eight runs.
template <class X, int kRun>
AL_DEVICE Packed<X, 8> column_of(const Array<Packed<X, kRun>, 8>& rows, int t) {
  Packed<X, 8> column;
  AL_UNROLL
  for (int j = 0; j < 8; j += 2) column.word[j / 2] = pair_of(rows[j], rows[j + 1], t);
  return column;
}

// X may be the GPU's own fp8, for the scores alone.
//
// With kAhead above 1, that many operands are kept on their way from LDS. Otherwise the order is
// clang's, which in a large kernel has each MFMA wait for its own read.
template <class X, int kAhead = 1>
struct WaveMatrix {
  using Element = X;

  static constexpr int kReadsAhead = kAhead;
  static constexpr int kRows = 16, kLaneRows = 1, kRun = AL_ARCH == 950 ? 4 : 8;
  static constexpr int kKeys = 32, kLaneKeys = 8;
  static constexpr int kTerms = 16 / sizeof(X);  // that a lane reads at once
  static constexpr int kStep = 4 * kTerms;       // columns of a query that one `Query` holds
  static constexpr int kOutputColumns = 128;
  static constexpr int kPadding =
      2 * kTerms;  // after a row of whole steps, to spread rows over banks
  static constexpr int kValuePadding = kPadding;

  using Query = Packed<X, kTerms>;
  using Probs = Packed<X, 8>;
  using Scores = Array<Floats<kLaneKeys>, kLaneRows>;
  using Output = Array<Floats<kOutputColumns / 4>, kLaneRows>;

  static AL_DEVICE int quarter() { return lane_id() / 16; }
  static AL_DEVICE int row(int) { return lane_id() % 16; }

  // Quarters that LDS serves together must hold keys whose rows start in the same bank on gfx942,
  // and in different banks on gfx950.
  static constexpr int first_key(int quarter) {
    return AL_ARCH == 950 ? quarter * 4 : quarter % 2 * 8 + quarter / 2 * 4;
  }
  static AL_DEVICE int lane_key() { return first_key(quarter()); }
  static constexpr int key(int j) { return j / 4 * 16 + j % 4; }
  static constexpr int key_read_by(int lane) { return first_key(lane % 16 / 4) + lane % 4; }

  // A lane's i-th value of an output row is in column lane_column() + column(i).
  static constexpr int kAdjacent = AL_ARCH == 950 ? 4 : 32;
  static AL_DEVICE int lane_column() { return quarter() * kAdjacent; }
  static AL_DEVICE constexpr int column(int i) { return i / kAdjacent * 16 + i % kAdjacent; }
  static AL_DEVICE bool is_within(int i, int width) {
    return (lane_column() + column(i)) / 32 * 32 < width;
  }

  template <class Op>
  static AL_DEVICE float row_reduce(float value, Op op) {
    value = op(value, shuffle_xor<16>(value));
    return op(value, shuffle_xor<32>(value));
  }

  template <int kPitch>
  static AL_DEVICE Query load_query(const X* rows) {
    return load<kTerms>(rows + lane_id() % 16 * kPitch + quarter() * kTerms);
  }

  template <int kCount, class Read, class Use>
  static AL_DEVICE void for_operands(Read read, Use use) {
    Array<decltype(read(0)), kCount> operands;
    AL_UNROLL
    for (int i = 0; i < kCount + kAhead; ++i) {
      if (i >= kAhead) use(i - kAhead, operands[i - kAhead]);
      if (i < kCount) operands[i] = read(i);
      if constexpr (kAhead > 1) __builtin_amdgcn_sched_barrier(0);
    }
  }

  template <int kPitch>
  static AL_DEVICE void add_scores(Scores& scores, const Query& query, const X* keys) {
    static_assert(banks::ways<X>([](int l) { return key_read_by(l) * kPitch + l / 16 * kTerms; }) ==
                  1);
    const X* const mine = keys + quarter() * kTerms + key_read_by(lane_id()) * kPitch;
    auto halves = bit_cast<Array<Floats<4>, 2>>(scores);
    halves[0] = multiply(load<kTerms>(mine), query, halves[0]);
    halves[1] = multiply(load<kTerms>(mine + 16 * kPitch), query, halves[1]);
    scores = bit_cast<Scores>(halves);
  }

  // `add_scores` for kCount queries, whose columns are kApart steps apart.
  template <int kPitch, int kCount, int kApart>
  static AL_DEVICE void add_many_scores(Scores& scores, const Query* queries, const X* keys) {
    const X* const mine = keys + key_read_by(lane_id()) * kPitch + quarter() * kTerms;
    constexpr int kJoined = kJoinedSteps<X>;
    static_assert(kCount % kJoined == 0);
    auto halves = bit_cast<Array<Floats<4>, 2>>(scores);
    for_operands<2 * kCount / kJoined>(
        [&](int i) {
          const X* const first = mine + i % 2 * 16 * kPitch + i / 2 * kJoined * kApart * kStep;
          return joined_steps<X>([&](int s) { return load<kTerms>(first + s * kApart * kStep); });
        },
        [&](int i, const auto& k) {
          const auto q = joined_steps<X>([&](int s) { return queries[i / 2 * kJoined + s]; });
          halves[i % 2] = multiply(k, q, halves[i % 2]);
        });
    scores = bit_cast<Scores>(halves);
  }

  // gfx942 has no instruction that rounds to bf16, and most of the code for it keeps NaN
  // and breaks ties. P needs neither: a NaN reaches the output through its sum.
  static AL_DEVICE Probs to_probs(const Scores& scores) {
    if constexpr (AL_ARCH != 942 || !std::is_same_v<X, bf16>) return narrow<X>(scores[0]);
    const auto rounded = [&](int j) { return bit_cast<uint32_t>(scores[0][j]) + 0x8000; };
    Probs probs;
    AL_UNROLL
    for (int j = 0; j < kLaneKeys; j += 2) {
      probs.word[j / 2] = upper_halves(rounded(j), rounded(j + 1));
    }
    return probs;
  }

#if AL_ARCH == 950
  // A lane needs one column of 8 keys, which two transposing reads give it.
  template <int kPitch>
  static AL_DEVICE void add_values(Output& out, const Probs& probs, const X* values) {
    constexpr auto read_by = [](int lane) { return lane / 4 * kPitch + lane % 4 * 4; };
    static_assert(banks::ways_in_order<8, 256>(read_by) == 1);
    auto sums = bit_cast<Array<Floats<4>, kOutputColumns / 16>>(out);
    for_operands<kOutputColumns / 16>(
        [&](int t) { return read_column(values + read_by(lane_id()) + t * 16, 16 * kPitch); },
        [&](int t, const auto& column) { sums[t] = multiply(column, probs, sums[t]); });
    out = bit_cast<Output>(sums);
  }
#else
  // A lane needs one column of 8 keys. It reads 8 columns of each and transposes them in registers,
  // so product t covers columns t, t + 8, t + 16, ...
  template <int kPitch>
  static AL_DEVICE void add_values(Output& out, const Probs& probs, const X* values) {
    static_assert(banks::ways([](int l) { return first_key(l / 16) * kPitch + l % 16 * 8; }) == 1);
    Array<Packed<X, 8>, kLaneKeys> rows;
    AL_UNROLL
    for (int j = 0; j < kLaneKeys; ++j)
      rows[j] = load<8>(values + (lane_key() + key(j)) * kPitch + lane_id() % 16 * 8);
    AL_UNROLL
    for (int t = 0; t < 8; ++t) add_column(out, t, column_of(rows, t), probs);
  }

  static AL_DEVICE void add_column(Output& out, int t, const auto& column, const auto& probs) {
    Floats<kOutputColumns / 4>& o = out[0];
    const auto sum = multiply(column, probs, Floats<4>{o[t], o[t + 8], o[t + 16], o[t + 24]});
    AL_UNROLL
    for (int r = 0; r < 4; ++r) o[t + 8 * r] = sum[r];
  }
#endif
};

// For values that are fp8 too. They are widened to fp16 on their way from LDS.
struct WaveMatrixFp8 : WaveMatrix<fp8, 4> {
  using Probs = Packed<fp16, 8>;

  static AL_DEVICE Probs to_probs(const Scores& scores) { return narrow<fp16>(scores[0]); }

#if AL_ARCH == 950
  // One transposing read gives a column of all 8 keys. Keys 16 apart start in the same bank, so a
  // read takes the first four keys from one run of 16 columns, and the others from its neighbour.
  template <int kPitch>
  static AL_DEVICE void add_values(Output& out, const Probs& probs, const fp8* values) {
    constexpr auto read_by = [](int lane, int run = 0) {
      const int j = lane % 16 / 2;
      return (first_key(lane / 16) + key(j)) * kPitch + (run ^ j / 4) * 16 + lane % 2 * 8;
    };
    static_assert(banks::ways_in_order<8, 256, fp8>(read_by) == 1);
    auto sums = bit_cast<Array<Floats<4>, kOutputColumns / 16>>(out);
    const auto read = [&](int t, int run) {
      return amdgcn::read_transposed(values + read_by(lane_id(), run) + t * 32);
    };
    for_operands<kOutputColumns / 32>(
        [&](int t) { return Array<Array<uint32_t, 2>, 2>{read(t, 0), read(t, 1)}; },
        [&](int t, const auto& words) {
          AL_UNROLL
          for (int run = 0; run < 2; ++run) {
            const Array<Packed<fp16, 4>, 2> column{native_e4m3_to_fp16(words[run][0]),
                                                   native_e4m3_to_fp16(words[1 - run][1])};
            sums[2 * t + run] = multiply(bit_cast<Probs>(column), probs, sums[2 * t + run]);
          }
        });
    out = bit_cast<Output>(sums);
  }
#else
  // The way to fp16 is through fp32, where transposing costs nothing.
  template <int kPitch>
  static AL_DEVICE void add_values(Output& out, const Probs& probs, const fp8* values) {
    static_assert(banks::ways_in_order<8, 128, fp8>(
                      [](int l) { return first_key(l / 16) * kPitch + l % 16 * 8; }) == 1);
    Array<Packed<fp8, 8>, kLaneKeys> rows;
    AL_UNROLL
    for (int j = 0; j < kLaneKeys; ++j)
      rows[j] = load<8>(values + (lane_key() + key(j)) * kPitch + lane_id() % 16 * 8);
    AL_UNROLL
    for (int t = 0; t < 8; ++t) {
      const auto value = [&](int j) { return unpack_native_e4m3(rows[j].word[t / 4])[t % 4]; };
      Packed<fp16, 8> column;
      AL_UNROLL
      for (int j = 0; j < 8; j += 2)
        column.word[j / 2] = amdgcn::exact_fp16_pair(value(j), value(j + 1));
      add_column(out, t, column, probs);
    }
  }
#endif
};

}  // namespace aiter_like
