// Both passes in one kernel, for a gate for each head. A block has one head of one prompt at a
// time, and its chunks go round a ring of stages:
//
//   one warp loads --> a warpgroup multiplies --> three warps solve --> two warpgroups scan, with
//   half of the state each --> the first warp stores
//
// The earlier steps run ahead into the block's next prompt.
#pragma once

#include "kernels/deltanet/plan.h"
#include "kernels/deltanet/prepare.h"
#include "kernels/deltanet/state.h"
#include "products.h"
#include "token_boxes.h"

namespace aiter_like {

template <class X>
struct PipelinedChunks {
  static constexpr int kScanners = 2, kThreads = (kScanners + 2) * kWarpgroup;
  static constexpr int kStages = 6, kScratches = 3;
  static constexpr int kRegisters = 65536 / kThreads;
  // The last 16 rows of a solve are twice the work of the first, so two warps take them in turns.
  static constexpr int kTurns = 2;

  using Prepare = PrepareChunk<X, false, WarpgroupProducts<X>>;
  using State = PromptState<X, false, WarpgroupProducts<X>>;

  struct Params : DeltaRuleParams {
    TokenBoxes q_boxes, k_boxes, v_boxes, out_boxes;

    Params(const DeltaRuleParams& p, int device)
        : DeltaRuleParams(p),
          q_boxes(device, p.q, p.requests.tokens, key_heads(p), p.key_dim),
          k_boxes(device, p.k, p.requests.tokens, key_heads(p), p.key_dim),
          v_boxes(device, p.v, p.requests.tokens, p.value_heads.divisor, p.value_dim),
          out_boxes(device, p.out, p.requests.tokens, p.value_heads.divisor, p.value_dim) {}

    static int key_heads(const DeltaRuleParams& p) {
      return p.value_heads.divisor / p.group.divisor;
    }
  };

  struct alignas(1024) Stage {
    typename State::Values values[kScanners];  // and then the outputs
    Chunk<X, false> chunk;
    alignas(16) float log_decay[kChunkTokens], beta[kChunkTokens];
    TokenRange tokens;  // none after the last chunk
    int head;
    Prompt prompt;  // with its first chunk
    Barrier loaded, multiplied, solved, scanned;
  };

  struct Shared {
    Stage stages[kStages];
    typename Prepare::Scratch scratch[kScratches];
  };

  static AL_DEVICE void prefetch_state(const Params& p, const Prompt& prompt, int head) {
    if (!prompt.has_state) return;
    AL_NO_UNROLL
    for (int row = lane_id(); row < p.value_dim; row += kWaveSize) {
      AL_NO_UNROLL
      for (int at = 0; at < p.key_dim << (p.state.dtype == DType::kF32 ? 2 : 1); at += 128)
        ptx::prefetch_to_l2(p.state.at(prompt.slot, head, row) + at);
    }
  }

  // Waits for the stage's last chunk, starts to store its outputs, and names the next.
  static AL_DEVICE void turn_over(const Params& p, Stage& stage, uint32_t parity, TokenRange tokens,
                                  int head) {
    stage.scanned.wait(parity);
    const TokenRange done{uniform(stage.tokens.first), uniform(stage.tokens.count)};
    const int done_head = uniform(stage.head);
    if (!ptx::elect_one()) return;
    if (done.count) {
      ptx::fence_async_proxy();
      AL_UNROLL
      for (int i = 0; i < kScanners; ++i)
        p.out_boxes.store(&stage.values[i], done, done_head, i * kStateRows);
      ptx::commit_stores();
    }
    stage.tokens = tokens, stage.head = head;
  }

  static AL_DEVICE void start_loads(const Params& p, Stage& stage, TokenRange tokens, int head) {
    if (!ptx::elect_one()) return;
    ptx::mbarrier_expect(stage.loaded.address(), sizeof stage.values + sizeof stage.chunk.inputs);
    AL_UNROLL
    for (int column = 0; column < kMaxKeyDim; column += 64) {
      const int key_head = p.group.div(head);
      p.k_boxes.load(stage.chunk.inputs.at(0, column), stage.loaded, tokens, key_head, column);
      p.q_boxes.load(stage.chunk.inputs.at(kChunkTokens, column), stage.loaded, tokens, key_head,
                     column);
    }
    ptx::wait_until_stores_have_read();
    AL_UNROLL
    for (int i = 0; i < kScanners; ++i)
      p.v_boxes.load(&stage.values[i], stage.loaded, tokens, head, i * kStateRows);
  }

  static AL_DEVICE void load_and_store(const Params& p, int items, Shared& shared) {
    PipelineState<kStages> at{.parity = 1};
    for (int item = blockIdx.x; item < items;
         item = shuffle(lane_id() == 0 ? take_item(p.plan) : 0, 0)) {
      const auto [nth, head] = p.value_heads.divmod(item);
      const Prompt prompt = read_prompt(p.plan, nth);
      auto scalars = Prepare::fetch(p, chunk_tokens(prompt, 0), head);
      AL_NO_UNROLL
      for (int index = 0; index * kChunkTokens < prompt.tokens; ++index, at.advance()) {
        const float log_decay = Prepare::log2_decay(p, scalars);
        const float beta = Prepare::beta_of(p, scalars);
        scalars = Prepare::fetch(p, chunk_tokens(prompt, index + 1), head);
        Stage& stage = shared.stages[at.stage];
        turn_over(p, stage, at.parity, chunk_tokens(prompt, index), head);
        stage.log_decay[lane_id()] = log_decay, stage.beta[lane_id()] = beta;
        if (index == 0 && lane_id() == 0) stage.prompt = prompt;
        start_loads(p, stage, chunk_tokens(prompt, index), head);
        arrive(stage.loaded);
        if (index == 0) prefetch_state(p, prompt, head);
      }
    }
    AL_NO_UNROLL
    for (int i = 0; i < kStages; ++i, at.advance()) {
      turn_over(p, shared.stages[at.stage], at.parity, {}, 0);
      arrive(shared.stages[at.stage].loaded);
    }
    if (ptx::elect_one()) ptx::wait_until_stores_have_read();
  }

  static AL_DEVICE void multiply(Shared& shared) {
    const int wave = uniform(wave_id() % 4);
    PipelineState<kStages> at, last_user{.stage = kStages - kScratches, .parity = 1};
    for (int ends = 0; ends < kTurns; at.advance(), last_user.advance()) {
      Stage& stage = shared.stages[at.stage];
      auto& scratch = shared.scratch[at.stage % kScratches];
      stage.loaded.wait(at.parity);
      if (uniform(stage.tokens.count)) {
        shared.stages[last_user.stage].solved.wait(last_user.parity);
        Prepare::decayed_products(wave, stage.chunk.inputs, scratch, stage.log_decay, [&] {
          if (wave == 0) scratch.log_decay[0][lane_id()] = stage.log_decay[lane_id()];
          if (wave == 1) scratch.beta[lane_id()] = stage.beta[lane_id()];
        });
      } else {
        ++ends;
      }
      arrive(stage.multiplied);
    }
  }

  static AL_DEVICE void solve(const Params& p, int solver, Shared& shared) {
    const int half = solver > 0;
    for (PipelineState<kStages> at{.stage = solver == kTurns};; at.advance()) {
      Stage& stage = shared.stages[at.stage];
      stage.multiplied.wait(at.parity);
      if (!uniform(stage.tokens.count)) return;
      Prepare::solve(p, half, shared.scratch[at.stage % kScratches], stage.chunk.mixing);
      ptx::fence_async_proxy();
      arrive(stage.solved);
      if (half) at.advance();
    }
  }

  static AL_DEVICE void scan(const Params& p, int scanner, Shared& shared) {
    for (PipelineState<kStages> at;;) {
      const Stage& first = shared.stages[at.stage];
      first.loaded.wait(at.parity);
      if (!uniform(first.tokens.count)) return;
      const Prompt prompt = move_words(first.prompt, [](int word) { return uniform(word); });
      State state(p, prompt, uniform(first.head), scanner * kStateRows);
      AL_NO_UNROLL
      for (int left = prompt.tokens; left > 0; left -= kChunkTokens, at.advance()) {
        Stage& stage = shared.stages[at.stage];
        stage.solved.wait(at.parity);
        state.step(stage.chunk, stage.values[scanner], [] {}, [] {});
        arrive(stage.scanned);
      }
    }
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const ChunkPlan::Counts counts = *p.plan.counts;
    if (!counts.is_fused) return;
    if (threadIdx.x < kStages) {
      Stage& stage = shared.stages[threadIdx.x];
      stage.tokens = {}, stage.head = 0;
      stage.loaded.init(kWaveSize), stage.multiplied.init(kWarpgroup);
      stage.solved.init(2 * kWaveSize), stage.scanned.init(kScanners * kWarpgroup);
      ptx::fence_async_proxy();
    }
    sync_block();
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role < kScanners) {
      set_registers<kRegisters, 168>();
      scan(p, role, shared);
    } else if (role == kScanners) {
      set_registers<kRegisters, 64>();
      multiply(shared);
    } else {
      set_registers<kRegisters, 112>();
      if (const int wave = uniform(wave_id() % 4); wave <= kTurns) return solve(p, wave, shared);
      load_and_store(p, uniform(counts.prompts * p.value_heads.divisor), shared);
    }
  }

  // An estimate of how much longer two passes take, with the GPU full.
  static float slack(const DeltaRuleParams& p) {
    return p.value_dim > kScanners * kStateRows ? 0 : 1.7f;
  }

  static void launch(const DeltaRuleParams& p, int64_t blocks, const Stream& stream) {
    launch_kernel<PipelinedChunks>({blocks}, Params(p, stream.device), stream);
  }
};

}  // namespace aiter_like
