// 16 rows of a state in a wave's registers, carried through a prompt a chunk at a time. Rows of a
// state never meet, so waves share nothing but the Chunk. The state stays in fp32 accumulators, and
// a rounded copy is the left operand of the products with it.
#pragma once

#include "chunk.h"
#include "requests.h"
#include "values.h"

namespace aiter_like {

static_assert(kStateRows == 16 * kGroupWaves);

template <class X, bool kPerChannel, class Products>
class PromptState {
  using F = Fragment<X>;
  using Operand = typename F::Operand;
  using ByToken = typename F::template Sums<kChunkTokens>;

 public:
  using Values = SwizzledTile<X, kChunkTokens, kStateRows>;

  // `first_row` is that of the tile of values. If some tokens are `done`, it starts as zeros.
  AL_DEVICE PromptState(const DeltaRuleParams& p, const Prompt& prompt, int head, int first_row,
                        int done = 0)
      : p_(p), prompt_(prompt), head_(head), row_(first_row + row_in_tile()), done_(done) {
    if (prompt.has_state && done == 0) {
      with_float_type(p.state.dtype, [&]<class S>(S) {
        Array<Array<Packed<S, F::kRun>, kRuns>, F::kLaneRows> runs{};
        for_runs<S>(prompt.slot,
                    [&](int r, int j, const S* from) { runs[r][j] = load<F::kRun>(from); });
        sums_ =
            bit_cast<decltype(sums_)>(widen(bit_cast<Packed<S, sizeof runs / sizeof(S)>>(runs)));
      });
    }
    save_if_due(true);
    out_ =
        p.out.at(prompt.first_token + lane_id() / 2, head) + (row_ + lane_id() % 2 * 8) * sizeof(X);
  }

  AL_DEVICE void read_start(int segment) {
    Runs runs;
    for_start(segment, [&](int r, int j, float* from) { runs[r][j] = widen(load<F::kRun>(from)); });
    sums_ = bit_cast<decltype(sums_)>(runs);
  }

  AL_DEVICE void write_start(int segment) const {
    const auto runs = bit_cast<Runs>(sums_);
    for_start(segment, [&](int r, int j, float* to) { store(to, narrow<float>(runs[r][j])); });
  }

  // To find what a segment does to any state, and to write nothing else. The rows after the tiles
  // of values start as the identity.
  AL_DEVICE void start_map() {
    next_save_ = -1;
    const int row = row_ - p_.value_tiles() * kStateRows;
    AL_UNROLL
    for (int e = 0; e < F::kLaneRows * kMaxKeyDim / 4; ++e) {
      const int r = e % F::kLaneRows, i = e / F::kLaneRows;
      sums_[r][i] = row + F::row(r) == F::column(i);
    }
  }

  // This lane's part of a chunk's output.
  using Output = Array<Packed<X, 8>, kChunkTokens / (kWaveSize / 2)>;

  AL_DEVICE void advance(const Chunk<X, kPerChannel>& chunk, Values& values) {
    step(chunk, values, [] {}, [&] { write(read_output(values), done_); });
  }

  // Takes the next chunk, and overwrites this wave's columns of `values` with its outputs. Both
  // functions are called while products run.
  AL_DEVICE void step(const Chunk<X, kPerChannel>& chunk, Values& values, auto first,
                      auto with_outputs) {
    const auto& mixing = chunk.mixing;
    Floats<kChunkTokens / 4> key_factor, query_factor;
    Array<Operand, 2> v;
    const auto read_tokens = [&] {
      key_factor = by_column<F, kChunkTokens>(mixing.key_factor);
      query_factor = by_column<F, kChunkTokens>(mixing.query_factor);
      v = {F::load_transposed(values, 0, row_in_tile()),
           F::load_transposed(values, 16, row_in_tile())};
    };
    const auto apply = [&](const Floats<kMaxKeyDim / 4>& decay) {
      AL_UNROLL
      for (int r = 0; r < F::kLaneRows; ++r) sums_[r] = sums_[r] * decay;
    };
    typename F::template Sums<2 * kChunkTokens> with_state;
    ByToken recalled, out, update;
    if (kPerChannel) read_tokens();
    const auto state = rounded(sums_);
    if constexpr (kPerChannel) apply(by_column<F, kMaxKeyDim>(mixing.decay));
    Products::with_rows(with_state, state, chunk.inputs, 0, false);
    const float decay = mixing.decay[0];
    if (!kPerChannel) read_tokens();
    first();
    // Without the branch, the compiler moves this out of that product's shadow.
    if (!kPerChannel && ballot(decay != 1))
      Products::hold(sums_), apply(filled<kMaxKeyDim / 4>(decay));

    Products::template wait<0>(with_state);
    AL_UNROLL
    for (int e = 0; e < F::kLaneRows * kChunkTokens / 4; ++e) {
      const int r = e / 8, i = e % 8;
      recalled[r][i] = fmaf(-key_factor[i], with_state[r][i], F::widened(v[i / 4])[r][i % 4]);
      out[r][i] = query_factor[i] * with_state[r][8 + i];
    }
    const auto residual = rounded(recalled);
    Products::with_rows(update, residual, mixing.mix, 0, false);
    Products::with_rows(out, residual, mixing.mix, kChunkTokens, true);
    Products::template wait<1>(update);
    Products::with_columns(sums_, rounded(update), chunk.written_keys());
    Products::template wait<1>(out);
    sync_wave();
    F::store_transposed(values, 0, row_in_tile(), F::rounded(out, 0));
    F::store_transposed(values, 16, row_in_tile(), F::rounded(out, 1));
    with_outputs();
    Products::template wait<0>(sums_);

    done_ = min(done_ + kChunkTokens, prompt_.tokens);
    if (done_ == next_save_) [[unlikely]]
      save_if_due(false);
  }

  static AL_DEVICE Output read_output(const Values& values) {
    sync_wave();
    constexpr int kAtOnce = kWaveSize / 2, kCount = kChunkTokens / kAtOnce;
    Output pieces;
    AL_UNROLL
    for (int i = 0; i < kCount; ++i)
      pieces[i] =
          load<8>(values.at(lane_id() / 2, row_in_tile() + lane_id() % 2 * 8) + i * kAtOnce * 64);
    sync_wave();
    return pieces;
  }

  // Of the chunk that starts `first` tokens into the prompt, unless that is negative.
  AL_DEVICE void write(const Output& output, int first) const {
    const bool has_output =
        row_ + lane_id() % 2 * 8 < p_.value_dim && next_save_ >= 0 && first >= 0;
    for (const auto& piece : output.item) {
      if (has_output && first + lane_id() / 2 < prompt_.tokens)
        store(reinterpret_cast<X*>(out_ + first * p_.out.byte_stride[0]), piece);
      first += kWaveSize / 2;
    }
  }

 private:
  static constexpr int kRuns = kMaxKeyDim / 4 / F::kRun;
  using Runs = Array<Array<Floats<F::kRun>, kRuns>, F::kLaneRows>;

  static AL_DEVICE int row_in_tile() { return wave_id() % kGroupWaves * 16; }

  template <int kCount>
  static AL_DEVICE auto rounded(const Array<Floats<kCount>, F::kLaneRows>& sums) {
    Array<Operand, kCount / 4> operands;
    AL_UNROLL
    for (int n = 0; n < kCount / 4; ++n) operands[n] = F::rounded(sums, n);
    return operands;
  }

  template <class S>
  AL_DEVICE void for_runs(int slot, auto f) const {
    AL_UNROLL
    for (int r = 0; r < F::kLaneRows; ++r) {
      S* const row = p_.state.template at<S>(slot, head_, row_ + F::row(r));
      const int width = row_ + F::row(r) < p_.value_dim ? p_.key_dim - F::column(0) : 0;
      AL_UNROLL
      for (int j = 0; j < kRuns; ++j) {
        if (j * 4 * F::kRun < width) f(r, j, row + F::column(j * F::kRun));
      }
    }
  }

  AL_DEVICE void for_start(int segment, auto f) const {
    float* const first = p_.segment_start(segment, head_, row_);
    AL_UNROLL
    for (int e = 0; e < F::kLaneRows * kRuns; ++e) {
      const int r = e / kRuns, j = e % kRuns;
      f(r, j, first + F::row(r) * kMaxKeyDim + F::column(j * F::kRun));
    }
  }

  // The request's own slot counts as one more checkpoint, at its end, and takes no other.
  AL_DEVICE void save_if_due(bool is_start) {
    next_save_ = prompt_.tokens;
    AL_NO_UNROLL
    for (int i = -1; i < p_.requests.checkpoints; ++i) {
      const Checkpoint point =
          i < 0 ? Checkpoint{prompt_.tokens, prompt_.slot}
                : Checkpoint::read(p_.requests, prompt_.request, i, prompt_.tokens);
      if (point.offset > done_) next_save_ = min(next_save_, point.offset);
      if (point.offset != done_ || is_start || (i >= 0 && point.slot == prompt_.slot)) continue;
      const auto runs = bit_cast<Runs>(sums_);
      with_float_type(p_.state.dtype, [&]<class S>(S) {
        for_runs<S>(point.slot, [&](int r, int j, S* to) { store(to, narrow<S>(runs[r][j])); });
      });
    }
  }

  const DeltaRuleParams& p_;
  const Prompt prompt_;
  const int head_, row_;
  int done_, next_save_;  // tokens. A map has no next save
  char* out_;             // this lane's first 16 bytes
  typename F::template Sums<kMaxKeyDim> sums_{};
};

}  // namespace aiter_like
