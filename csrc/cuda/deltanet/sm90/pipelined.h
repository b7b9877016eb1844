// Both passes in one kernel, for a gate for each head. A block has one head of one prompt at a
// time, and its chunks go round a ring of stages:
//
//   a warpgroup copies and multiplies --> two pairs of warps take turns to solve --> two warpgroups
//   scan, with half of the state each
//
// The first runs ahead into the block's next prompt.
#pragma once

#include "kernels/deltanet/plan.h"
#include "kernels/deltanet/prepare.h"
#include "kernels/deltanet/state.h"
#include "products.h"

namespace aiter_like {

template <class X>
struct PipelinedChunks {
  static constexpr int kScanners = 2, kThreads = (kScanners + 2) * kWarpgroup;
  static constexpr int kSolvers = 2, kSolverThreads = kWarpgroup / kSolvers;
  static constexpr int kStages = 6, kAhead = 2;
  static constexpr int kRegisters = 65536 / kThreads;

  using Prepare = PrepareChunk<X, false, WarpgroupProducts<X>>;
  using State = PromptState<X, false, WarpgroupProducts<X>>;

  struct alignas(1024) Stage {
    typename State::Values values[kScanners];
    Chunk<X, false> chunk;
    int item;  // or -1 after the last
    StageBarriers barriers;
  };

  struct Gates {
    alignas(16) float log_decay[kChunkTokens], beta[kChunkTokens];
  };

  static constexpr int kGateChunks = 2 * kGroupWaves;

  struct Shared {
    Stage stages[kStages];
    typename Prepare::Scratch scratch[kSolvers];
    StageBarriers scratch_barriers[kSolvers];
    Gates gates[kGateChunks];
    int item;
  };

  static AL_DEVICE void prefetch_state(const DeltaRuleParams& p, const Prompt& prompt, int head) {
    const int row = threadIdx.x % kWarpgroup;
    if (!prompt.has_state || row >= p.value_dim) return;
    AL_NO_UNROLL
    for (int at = 0; at < p.key_dim << (p.state.dtype == DType::kF32 ? 2 : 1); at += 128)
      ptx::prefetch_to_l2(p.state.at(prompt.slot, head, row) + at);
  }

  // What `RowPieces` does, in fewer instructions.
  static AL_DEVICE void start_copies(const DeltaRuleParams& p, TokenRange tokens, int head,
                                     Stage& stage) {
    const int column = threadIdx.x % 16 * 8, first_row = threadIdx.x % kWarpgroup / 16;
    const auto copy = [&](const Strided<2>& tensor, int head, int columns, const X* to) {
      const char* const from = move_words(tensor.at(tokens.first, head) + column * sizeof(X),
                                          [](uint32_t word) { return ptx::opaque(word); });
      AL_UNROLL
      for (int row = 0; row < kChunkTokens; row += 8) {
        const uint32_t token = min(first_row + row, tokens.count - 1);
        ptx::copy_16_async<false>(ptx::shared_address(to) + row * 128,
                                  from + uint64_t{token} * uint32_t(tensor.byte_stride[0]),
                                  column < columns);
      }
    };
    const X* const keys = stage.chunk.inputs.at(first_row, column);
    copy(p.k, p.group.div(head), p.key_dim, keys);
    copy(p.q, p.group.div(head), p.key_dim, keys + kChunkTokens * 64);
    copy(p.v, head, p.value_dim,
         stage.values[column / kStateRows].at(first_row, column % kStateRows));
  }

  static AL_DEVICE void copy_and_multiply(const DeltaRuleParams& p, int items, Shared& shared) {
    const auto sync = [] { ptx::sync_named<1, kWarpgroup>(); };
    const int wave = uniform(wave_id() % 4);
    PipelineState<kStages> copied{.parity = 1}, multiplied;
    PipelineState<kSolvers> solver{.parity = 1};
    const auto claim_stage = [&](int item) -> Stage& {
      Stage& stage = shared.stages[copied.stage];
      stage.barriers.empty.wait(copied.parity), copied.advance();
      if (threadIdx.x % kWarpgroup == 0) stage.item = item;
      return stage;
    };
    const auto hand_over = [&](auto fill) {
      StageBarriers& barriers = shared.scratch_barriers[solver.stage];
      barriers.empty.wait(solver.parity);
      fill(shared.scratch[solver.stage]);
      arrive(barriers.full), solver.advance();
    };
    for (int item = blockIdx.x; item < items; item = uniform(shared.item)) {
      const auto [nth, head] = p.value_heads.divmod(item);
      const Prompt prompt = read_prompt(p.plan, nth);
      const int chunks = ceil_div(prompt.tokens, kChunkTokens);
      auto scalars = Prepare::fetch(p, chunk_tokens(prompt, wave), head);
      AL_NO_UNROLL
      for (int index = -kAhead; index < chunks; ++index) {
        if (index >= 0) {
          // Each warp sums the gates of one of the next four chunks.
          if (index % kGroupWaves == 0) {
            Gates& mine = shared.gates[uint32_t(index + wave) % kGateChunks];
            mine.log_decay[lane_id()] = Prepare::log2_decay(p, scalars);
            mine.beta[lane_id()] = Prepare::beta_of(p, scalars);
            scalars = Prepare::fetch(p, chunk_tokens(prompt, index + kGroupWaves + wave), head);
          }
          ptx::wait_for_copies<kAhead - 1>();
          ptx::fence_async_proxy();
          sync();
          const Gates& gates = shared.gates[uint32_t(index) % kGateChunks];
          const auto& inputs = shared.stages[multiplied.stage].chunk.inputs;
          hand_over([&](auto& scratch) {
            Prepare::decayed_products(wave, inputs, scratch, gates.log_decay, [&] {
              if (wave == 0) scratch.log_decay[0][lane_id()] = gates.log_decay[lane_id()];
              if (wave == 1) scratch.beta[lane_id()] = gates.beta[lane_id()];
            });
          });
          multiplied.advance();
        }
        if (index + kAhead < chunks)
          start_copies(p, chunk_tokens(prompt, index + kAhead), head, claim_stage(item));
        ptx::commit_copies();
        if (index == -1) prefetch_state(p, prompt, head);
      }
      if (threadIdx.x % kWarpgroup == 0) shared.item = take_item(p.plan);
      sync();
    }
    for (int i = 0; i < kSolvers; ++i) claim_stage(-1), hand_over([](auto&) {});
  }

  static AL_DEVICE void solve(const DeltaRuleParams& p, Shared& shared) {
    const int solver = uniform(wave_id() % 4 / 2), wave = uniform(wave_id() % 2);
    StageBarriers& barriers = shared.scratch_barriers[solver];
    for (int at = solver, parity = 0;; at = (at + kSolvers) % kStages, parity ^= 1) {
      Stage& stage = shared.stages[at];
      barriers.full.wait(parity);
      const bool is_end = uniform(stage.item) < 0;
      if (!is_end) Prepare::solve(p, wave, shared.scratch[solver], stage.chunk.mixing);
      ptx::fence_async_proxy();
      arrive(stage.barriers.full), arrive(barriers.empty);
      if (is_end) return;
    }
  }

  static AL_DEVICE void scan(const DeltaRuleParams& p, int scanner, Shared& shared) {
    for (PipelineState<kStages> at;;) {
      shared.stages[at.stage].barriers.full.wait(at.parity);
      const int item = uniform(shared.stages[at.stage].item);
      if (item < 0) return;
      const auto [nth, head] = p.value_heads.divmod(item);
      const Prompt prompt = read_prompt(p.plan, nth);
      State state(p, prompt, head, scanner * kStateRows);
      AL_NO_UNROLL
      for (int left = prompt.tokens; left > 0; left -= kChunkTokens, at.advance()) {
        Stage& stage = shared.stages[at.stage];
        stage.barriers.full.wait(at.parity);
        state.advance(stage.chunk, stage.values[scanner]);
        arrive(stage.barriers.empty);
      }
    }
  }

  static AL_DEVICE void run(const DeltaRuleParams& p, Shared& shared) {
    const ChunkPlan::Counts counts = *p.plan.counts;
    if (!counts.is_fused) return;
    if (const int i = threadIdx.x; i < kStages) {
      shared.stages[i].barriers.full.init(kSolverThreads);
      shared.stages[i].barriers.empty.init(kScanners * kWarpgroup);
      if (i < kSolvers) {
        shared.scratch_barriers[i].full.init(kWarpgroup);
        shared.scratch_barriers[i].empty.init(kSolverThreads);
      }
    }
    sync_block();
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role < kScanners) {
      set_registers<kRegisters, 168>();
      scan(p, role, shared);
    } else if (role == kScanners) {
      set_registers<kRegisters, 80>();
      copy_and_multiply(p, uniform(counts.prompts * p.value_heads.divisor), shared);
    } else {
      set_registers<kRegisters, 96>();
      solve(p, shared);
    }
  }

  // How much longer two passes take, with the GPU full. Measured on an H200.
  static float slack(const DeltaRuleParams& p) {
    return p.value_dim > kScanners * kStateRows ? 0 : 1.25f;
  }
};

}  // namespace aiter_like
