// The gated delta rule token by token, for decodes and drafts. Bound by memory: a state is read
// once, and written once or after each draft.
//
// A block has 32 rows of one head's state in registers. Sixteen lanes share a row, so a product
// with it takes four shuffles. The output does not wait for the update:
//
//   o = (S + u k^T) q = S q + u (k . q)
//
// This kernel also zeroes the outputs of padding, and checks the checkpoints of all but prompts.
#pragma once

#include "kernels/common/reduce.h"
#include "requests.h"
#include "values.h"

namespace aiter_like {

template <class X, bool kPerChannel>
struct RecurrentDeltaRule {
  static constexpr int kThreads = 128, kMinBlocks = 4;
  static constexpr int kSharers = 16, kLaneRows = 4, kRows = kThreads / kSharers * kLaneRows;
  static constexpr int kRun = 4, kRuns = kMaxKeyDim / kSharers / kRun;
  static constexpr int kGates = kPerChannel ? kRun : 1, kGateRuns = kPerChannel ? kRuns : 1;

  using Run = Floats<kRun>;
  using Rows = Array<Array<Run, kRuns>, kLaneRows>;

  struct Params : DeltaRuleParams {
    FastDiv row_blocks;
  };

  struct Token {
    Array<Packed<X, kRun>, kRuns> q, k;
    Array<PendingFloats<X, kGates>, kGateRuns> g;
    Packed<X, kLaneRows> v;
    PendingFloats<X, 1> beta;
  };

  static AL_DEVICE int column(int run) { return (run * kSharers + threadIdx.x % kSharers) * kRun; }

  static AL_DEVICE Token fetch(const Params& p, int token, int head, int row) {
    Token t{};
    const int key_head = p.group.div(head);
    AL_UNROLL
    for (int j = 0; j < kRuns; ++j) {
      if (column(j) >= p.key_dim) continue;
      t.q[j] = load<kRun>(p.q.template at<X>(token, key_head) + column(j));
      t.k[j] = load<kRun>(p.k.template at<X>(token, key_head) + column(j));
      if (j < kGateRuns) t.g[j].fetch(p.g.at(token, head), kPerChannel * column(j), p.g.dtype);
    }
    if (row < p.value_dim) t.v = load<kLaneRows>(p.v.template at<X>(token, head) + row);
    t.beta.fetch(p.beta.at(token, head), 0, p.beta.dtype);
    return t;
  }

  // Calls `f(r, j, address)` for each run of the state that this thread has.
  template <class S>
  static AL_DEVICE void for_runs(const Params& p, int slot, int head, int row, auto f) {
    if (row >= p.value_dim) return;
    char* first = p.state.at(slot, head, row) + column(0) * sizeof(S);
    AL_UNROLL
    for (int r = 0; r < kLaneRows; ++r, first += p.state.byte_stride[2]) {
      AL_UNROLL
      for (int j = 0; j < kRuns; ++j) {
        if (column(j) < p.key_dim) f(r, j, reinterpret_cast<S*>(first) + j * kSharers * kRun);
      }
    }
  }

  static AL_DEVICE Rows load_state(const Params& p, int slot, int head, int row) {
    Rows state{};
    with_float_type(p.state.dtype, [&]<class S>(S) {
      Array<Packed<S, kRun>, kLaneRows * kRuns> runs{};
      for_runs<S>(p, slot, head, row,
                  [&](int r, int j, const S* from) { runs[r * kRuns + j] = load<kRun>(from); });
      AL_UNROLL
      for (int i = 0; i < kLaneRows * kRuns; ++i) state[i / kRuns][i % kRuns] = widen(runs[i]);
    });
    return state;
  }

  static AL_DEVICE float dot(const Array<Run, kRuns>& a, const Array<Run, kRuns>& b) {
    float total = 0;
    AL_UNROLL
    for (int i = 0; i < kRuns * kRun; ++i)
      total = fmaf(a[i / kRun][i % kRun], b[i / kRun][i % kRun], total);
    return subwarp_reduce<kSharers>(total, Sum{});
  }

  static AL_DEVICE Floats<kLaneRows> step(const Params& p, Rows& state, const Token& t,
                                          const Array<Run, kRuns>& decay) {
    Array<Run, kRuns> q, k;
    AL_UNROLL
    for (int j = 0; j < kRuns; ++j) q[j] = widen(t.q[j]), k[j] = widen(t.k[j]);
    const float q_factor = p.scale * norm_factor(p, dot(q, q)),
                k_factor = norm_factor(p, dot(k, k));
    const float beta = activated_beta(p, t.beta.get(p.beta.dtype)[0]), q_dot_k = dot(q, k);
    Floats<kLaneRows> out;
    AL_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      AL_UNROLL
      for (int j = 0; j < kRuns; ++j) state[r][j] = state[r][j] * decay[j];
      const float u = beta * k_factor * fmaf(-k_factor, dot(state[r], k), widen(t.v)[r]);
      out[r] = q_factor * fmaf(u, q_dot_k, dot(state[r], q));
      AL_UNROLL
      for (int j = 0; j < kRuns; ++j) state[r][j] = state[r][j] + k[j] * u;
    }
    return out;
  }

  static AL_DEVICE void run(const Params& p) {
    const StateBatch& all = p.requests;
    const auto [item, row_block] = p.row_blocks.divmod(blockIdx.x);
    const auto [index, head] = p.value_heads.divmod(item);
    const int row = row_block * kRows + threadIdx.x / kSharers * kLaneRows;
    const bool writes_out = threadIdx.x % kSharers == 0 && row < p.value_dim;

    PendingFloats<X, 1> a_log;
    Array<PendingFloats<X, kGates>, kGateRuns> bias;
    if (p.a_log) a_log.fetch(p.a_log.at(head), 0, p.a_log.dtype);
    AL_UNROLL
    for (int j = 0; j < kGateRuns; ++j) {
      if (p.bias && column(j) < p.key_dim)
        bias[j].fetch(p.bias.at(head), kPerChannel * column(j), p.bias.dtype);
    }

    const StateRequest request = StateRequest::read(all, index);
    if (request.is_prompt(p.most_recurrent)) return;
    if (request.slot < 0) {
      AL_NO_UNROLL
      for (int t = threadIdx.x % kSharers; t < request.tokens && row < p.value_dim; t += kSharers)
        store(p.out.template at<X>(request.first_token + t, head) + row, Packed<X, kLaneRows>{});
      return;
    }

    Token token = fetch(p, request.first_token, head, row);
    Rows state = request.has_state ? load_state(p, request.slot, head, row) : Rows{};
    for (int t = 0;;) {
      int64_t slot = t + 1 == request.tokens ? request.slot : -1;
      if (request.accepted) slot = load_index(all.slots.at(index, t), all.slots.dtype);
      Array<Run, kRuns> decay;
      AL_UNROLL
      for (int j = 0; j < kGateRuns; ++j) {
        const auto logs = log2_decays(p, token.g[j].get(p.g.dtype) + bias[j].get(p.bias.dtype),
                                      a_log.get(p.a_log.dtype)[0]);
        AL_UNROLL
        for (int i = 0; i < kRun; ++i) decay[j][i] = fast_exp2(logs[i % kGates]);
      }
      if (!kPerChannel) decay = filled<kRuns>(decay[0]);
      const Floats<kLaneRows> out = step(p, state, token, decay);
      if (writes_out)
        store(p.out.template at<X>(request.first_token + t, head) + row, narrow<X>(out));
      if (++t < request.tokens) token = fetch(p, request.first_token + t, head, row);
      if (all.slot_bound.holds_unless_padding(slot)) {
        with_float_type(p.state.dtype, [&]<class S>(S) {
          for_runs<S>(p, slot, head, row,
                      [&](int r, int j, S* to) { store(to, narrow<S>(state[r][j])); });
        });
      }
      if (t == request.tokens) break;
    }
    AL_NO_UNROLL
    for (int i = threadIdx.x; i < all.checkpoints; i += kThreads)
      Checkpoint::read(all, index, i, 0);
  }

  static void launch(const DeltaRuleParams& p, const Stream& stream) {
    const int64_t row_blocks = ceil_div(p.value_dim, kRows);
    const int64_t requests = p.requests.batch + (p.requests.qo_indptr ? 2 : 0);
    launch_kernel<RecurrentDeltaRule>({requests * p.value_heads.divisor * row_blocks},
                                      Params{p, FastDiv::by(row_blocks)}, stream);
  }
};

}  // namespace aiter_like
