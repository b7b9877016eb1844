// The gated delta rule token by token, for decodes and drafts. Bound by memory: a state is read
// once, and written once or after each draft.
//
// A block has 16 or 32 rows of one head's state in registers. Sixteen lanes share a row, so a
// product with it takes four shuffles. The output does not wait for the update:
//
//   o = (S + u k^T) q = S q + u (k . q)
//
// This kernel also zeroes the outputs of padding, and checks the checkpoints of all but prompts.
#pragma once

#include "kernels/common/reduce.h"
#include "requests.h"
#include "values.h"

namespace aiter_like {

// kIsPlain is for the usual decode: a token for each request, an fp32 pool and no other option. A
// small batch waits for little but instructions and parameters, and this has half of them. It waits
// less still with fewer kLaneRows, though a large batch then takes longer.
template <class X, bool kPerChannel, bool kIsPlain, int kLaneRows = 4>
struct RecurrentDeltaRule {
  static constexpr int kThreads = 128, kMinBlocks = kIsPlain && AL_HOPPER_KERNELS ? 8 : 4;
  static constexpr int kSharers = 16, kRows = kThreads / kSharers * kLaneRows;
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

  // Lanes past a narrow head load its last run again, so that no load needs a branch.
  static AL_DEVICE int loaded_column(const Params& p, int run) {
    return min(column(run), p.key_dim - kRun);
  }

  static AL_DEVICE Token fetch(const Params& p, int token, int head, int row) {
    Token t;
    const int key_head = p.group.div(head);
    AL_UNROLL
    for (int j = 0; j < kRuns; ++j) {
      t.q[j] = load<kRun>(p.q.template at<X>(token, key_head) + loaded_column(p, j));
      t.k[j] = load<kRun>(p.k.template at<X>(token, key_head) + loaded_column(p, j));
      if (j < kGateRuns)
        t.g[j] = t.g[j].fetch(p.g.at(token, head), kPerChannel * loaded_column(p, j), p.g.dtype);
    }
    t.v = load<kLaneRows>(p.v.template at<X>(token, head) + row);
    t.beta = t.beta.fetch(p.beta.at(token, head), 0, p.beta.dtype);
    return t;
  }

  // Calls `f(r, address)` for a run of each of this thread's rows.
  template <class S>
  static AL_DEVICE void for_rows(const Params& p, int slot, int head, int row, int run, auto f) {
    char* address = p.state.at(slot, head, row) + loaded_column(p, run) * sizeof(S);
    AL_UNROLL
    for (int r = 0; r < kLaneRows; ++r, address += p.state.byte_stride[2])
      f(r, reinterpret_cast<S*>(address));
  }

  static AL_DEVICE Rows load_state(const Params& p, int slot, int head, int row) {
    Rows state;
    with_float_type(kIsPlain ? DType::kF32 : p.state.dtype, [&]<class S>(S) {
      AL_UNROLL
      for (int j = 0; j < kRuns; ++j) {
        for_rows<S>(p, slot, head, row, j,
                    [&](int r, const S* from) { state[r][j] = widen(load<kRun>(from)); });
      }
    });
    return state;
  }

  static AL_DEVICE void store_state(const Params& p, int slot, int head, int row,
                                    const Rows& state) {
    with_float_type(kIsPlain ? DType::kF32 : p.state.dtype, [&]<class S>(S) {
      AL_UNROLL
      for (int j = 0; j < kRuns; ++j) {
        if (column(j) >= p.key_dim) continue;
        for_rows<S>(p, slot, head, row, j,
                    [&](int r, S* to) { store(to, narrow<S>(state[r][j])); });
      }
    });
  }

  static AL_DEVICE Array<Run, kRuns> decays(const Params& p, const auto& gate, const Token& token) {
    Array<Run, kRuns> decay;
    AL_UNROLL
    for (int j = 0; j < kGateRuns; ++j) {
      const auto logs = gate[j].log2_decays(p, token.g[j].get(p.g.dtype));
      AL_UNROLL
      for (int i = 0; i < kRun; ++i) decay[j][i] = fast_exp2(logs[i % kGates]);
    }
    return kPerChannel ? decay : filled<kRuns>(decay[0]);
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
    for (int j = 0; j < kRuns; ++j) {
      const uint32_t kept = column(j) < p.key_dim ? ~0u : 0;
      q[j] = widen(Packed<X, kRun>{t.q[j].word[0] & kept, t.q[j].word[1] & kept});
      k[j] = widen(Packed<X, kRun>{t.k[j].word[0] & kept, t.k[j].word[1] & kept});
    }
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
    const int own_row = row_block * kRows + threadIdx.x / kSharers * kLaneRows;
    const int row = min(own_row, p.value_dim - kLaneRows);
    const bool exists = own_row < p.value_dim;
    Array<PendingGate<X, kGates>, kGateRuns> gate;
    Token token;
    const auto fetch_first = [&](int first_token) {
      token = fetch(p, first_token, head, row);
      AL_UNROLL
      for (int j = 0; j < kGateRuns; ++j)
        gate[j] = gate[j].fetch(p, head, kPerChannel * loaded_column(p, j));
    };
    const StateRequest request =
        kIsPlain ? StateRequest::read_decode(all, index, [&] { fetch_first(index); })
                 : StateRequest::read(all, index);
    if (request.slot < 0 || (!kIsPlain && request.is_prompt(p.most_recurrent))) [[unlikely]] {
      AL_NO_UNROLL
      for (int t = threadIdx.x % kSharers; t < request.tokens && request.slot < 0 && exists;
           t += kSharers)
        store(p.out.template at<X>(request.first_token + t, head) + row, Packed<X, kLaneRows>{});
      return;
    }

    if (!kIsPlain) fetch_first(request.first_token);
    // With four rows, the state and the gate's inputs do not fit in registers together.
    constexpr bool kDecaysFirst = kIsPlain && kLaneRows > 2;
    Array<Run, kRuns> decay;
    if (kDecaysFirst) {
      const int line = threadIdx.x % kSharers, column = min(line % 4 * 32, p.key_dim - 1);
      if (request.has_state)
        expect_read(p.state.template at<float>(request.slot, head, row + line / 4) + column);
      decay = decays(p, gate, token);
    }
    Rows state{};
    if (request.has_state) [[likely]]
      state = load_state(p, request.slot, head, row);
    for (int t = 0;;) {
      int64_t slot = t + 1 == request.tokens ? request.slot : -1;
      if (request.accepted) [[unlikely]]
        slot = load_index(all.slots.at(index, t), all.slots.dtype);
      if (!kDecaysFirst) decay = decays(p, gate, token);
      const Floats<kLaneRows> out = step(p, state, token, decay);
      if (exists && threadIdx.x % kSharers == 0)
        store(p.out.template at<X>(request.first_token + t, head) + row, narrow<X>(out));
      if (++t < request.tokens) token = fetch(p, request.first_token + t, head, row);
      if (exists && (kIsPlain || all.slot_bound.holds_unless_padding(slot)))
        store_state(p, slot, head, row, state);
      if (t == request.tokens) break;
    }
    AL_NO_UNROLL
    for (int i = threadIdx.x; !kIsPlain && i < all.checkpoints; i += kThreads)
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
