// 16 rows of a state in a wave's registers, carried through a prompt a chunk at a time. Rows of a
// state never meet, so waves share nothing but the Chunk. The state stays in fp32 accumulators, and
// a rounded copy is the left operand of the products with it.
#pragma once

#include "chunk.h"
#include "requests.h"
#include "values.h"

namespace aiter_like {

constexpr int kStateWaves = 4, kStateRows = 16 * kStateWaves;  // that share a tile of values

// The products of a chunk's step, one wave at a time. They are done when they return.
template <class X>
struct WaveProducts {
  using F = Fragment<X>;

  // sums (+)= a tile[:, first_column:]^T
  template <int kSteps>
  static AL_DEVICE void with_rows(auto& sums, const Array<typename F::Operand, kSteps>& a,
                                  const auto& tile, int first_column, bool add) {
    if (!add) sums = {};
    AL_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i)
      F::multiply(sums, i % 2, a[i / 2], F::load(tile, i % 2 * 16, first_column + i / 2 * 16));
  }

  // sums += a tile
  static AL_DEVICE void with_columns(auto& sums, const auto& a, const auto& tile) {
    constexpr int kTiles = kMaxKeyDim / 16;
    AL_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      F::multiply(sums, i % kTiles, a[i / kTiles],
                  F::load_transposed(tile, i / kTiles * 16, i % kTiles * 16));
    }
  }

  template <int kPending>
  static AL_DEVICE void wait(auto&) {}
  static AL_DEVICE void publish_writes() {}
};

template <class X, bool kPerChannel, class Products>
class PromptState {
  using F = Fragment<X>;
  using Operand = typename F::Operand;
  using ByToken = typename F::template Sums<kChunkTokens>;

 public:
  using Values = SwizzledTile<X, kChunkTokens, kStateRows>;

  // `first_row` is that of the tile of values.
  AL_DEVICE PromptState(const DeltaRuleParams& p, const Prompt& prompt, int head, int first_row)
      : p_(p), prompt_(prompt), head_(head), row_(first_row + row_in_tile()) {
    if (prompt.has_state) {
      with_float_type(p.state.dtype, [&]<class S>(S) {
        Array<Array<Packed<S, F::kRun>, kRuns>, F::kLaneRows> runs{};
        for_runs<S>(prompt.slot,
                    [&](int r, int j, const S* from) { runs[r][j] = load<F::kRun>(from); });
        sums_ =
            bit_cast<decltype(sums_)>(widen(bit_cast<Packed<S, sizeof runs / sizeof(S)>>(runs)));
      });
    }
    save_if_due();
  }

  // Takes the next chunk, and overwrites this wave's columns of `values`. `meanwhile` is called
  // while the longest products run.
  AL_DEVICE void advance(const Chunk<X, kPerChannel>& chunk, Values& values, auto meanwhile) {
    ByToken recalled, out, update;
    const auto state = rounded(sums_);
    Products::with_rows(recalled, state, chunk.k[0], 0, false);
    Products::with_rows(out, state, chunk.q, 0, false);
    meanwhile();
    const auto decay =
        kPerChannel ? by_column<kMaxKeyDim>(chunk.decay) : filled<kMaxKeyDim / 4>(chunk.decay[0]);
    AL_UNROLL
    for (int r = 0; r < F::kLaneRows; ++r) sums_[r] = sums_[r] * decay;
    const auto key_factor = by_column<kChunkTokens>(chunk.key_factor);
    const auto query_factor = by_column<kChunkTokens>(chunk.query_factor);
    const Array<typename F::template Sums<16>, 2> v{
        F::widened(F::load_transposed(values, 0, row_in_tile())),
        F::widened(F::load_transposed(values, 16, row_in_tile()))};

    Products::template wait<0>(recalled);
    Products::template wait<0>(out);
    AL_UNROLL
    for (int r = 0; r < F::kLaneRows; ++r) {
      AL_UNROLL
      for (int i = 0; i < kChunkTokens / 4; ++i)
        recalled[r][i] = fmaf(-key_factor[i], recalled[r][i], v[i / 4][r][i % 4]);
      out[r] = out[r] * query_factor;
    }
    const auto residual = rounded(recalled);
    Products::with_rows(update, residual, chunk.mix, 0, false);
    Products::with_rows(out, residual, chunk.mix, kChunkTokens, true);
    Products::template wait<1>(update);
    Products::with_columns(sums_, rounded(update), chunk.written_keys());
    Products::template wait<1>(out);
    write_out(rounded(out), values);
    Products::template wait<0>(sums_);

    done_ = min(done_ + kChunkTokens, prompt_.tokens);
    if (done_ == next_save_) save_if_due();
  }

 private:
  static constexpr int kRuns = kMaxKeyDim / 4 / F::kRun;

  static AL_DEVICE int row_in_tile() { return wave_id() % kStateWaves * 16; }

  template <int kCount>
  static AL_DEVICE auto rounded(const Array<Floats<kCount>, F::kLaneRows>& sums) {
    Array<Operand, kCount / 4> operands;
    AL_UNROLL
    for (int n = 0; n < kCount / 4; ++n) operands[n] = F::rounded(sums, n);
    return operands;
  }

  // The entries for this lane's columns.
  template <int kColumns>
  static AL_DEVICE Floats<kColumns / 4> by_column(const float* entries) {
    Array<Packed<float, F::kRun>, kColumns / 4 / F::kRun> runs;
    AL_UNROLL
    for (int i = 0; i < kColumns / 4; i += F::kRun)
      runs[i / F::kRun] = load<F::kRun>(entries + F::column(i));
    return bit_cast<Floats<kColumns / 4>>(runs);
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

  AL_DEVICE void write_out(const Array<Operand, 2>& out, Values& values) const {
    sync_wave();
    F::store_transposed(values, 0, row_in_tile(), out[0]);
    F::store_transposed(values, 16, row_in_tile(), out[1]);
    sync_wave();
    const int column = lane_id() % 2 * 8;
    AL_UNROLL
    for (int i = 0; i < 2 * kChunkTokens / kWaveSize; ++i) {
      const int t = lane_id() / 2 + i * kWaveSize / 2;
      const auto piece = load<8>(values.at(t, row_in_tile() + column));
      if (done_ + t < prompt_.tokens && row_ + column < p_.value_dim)
        store(p_.out.template at<X>(prompt_.first_token + done_ + t, head_) + row_ + column, piece);
    }
  }

  // The request's own slot counts as one more checkpoint, at its end.
  AL_DEVICE void save_if_due() {
    next_save_ = prompt_.tokens;
    AL_NO_UNROLL
    for (int i = -1; i < p_.requests.checkpoints; ++i) {
      const Checkpoint point =
          i < 0 ? Checkpoint{prompt_.tokens, prompt_.slot}
                : Checkpoint::read(p_.requests, prompt_.request, i, prompt_.tokens);
      if (point.offset > done_) next_save_ = min(next_save_, point.offset);
      if (point.offset != done_ || done_ == 0) continue;
      const auto runs = bit_cast<Array<Array<Floats<F::kRun>, kRuns>, F::kLaneRows>>(sums_);
      with_float_type(p_.state.dtype, [&]<class S>(S) {
        for_runs<S>(point.slot, [&](int r, int j, S* to) { store(to, narrow<S>(runs[r][j])); });
      });
    }
  }

  const DeltaRuleParams& p_;
  const Prompt prompt_;
  const int head_, row_;
  int done_ = 0, next_save_;  // tokens
  typename F::template Sums<kMaxKeyDim> sums_{};
};

}  // namespace aiter_like
