// Prefill on wgmma, for tiles of 128 query rows. A producer warpgroup loads, and two consumers own
// 64 rows each. An fp8 cache adds a converter warpgroup between them. Bound by the tensor cores.
//
// A consumer issues a tile's Q K between the two halves of the previous tile's P V. The consumers
// take turns to start (ping-pong), so that the tensor cores have one's products while the other is
// in its softmax. A block's tiles are one stream: an item's last P V goes with the next's first Q
// K.
//
// Other instructions issue at half rate beside wgmma, so most tiles use SpeculativeSoftmax. An
// item's keys are taken from last to first, so that the tile which has no `row_max` to go by is
// also the one that a causal mask cuts.
#pragma once

#include <numeric>

#include "attention/sm90/converter.h"
#include "attention/sm90/producer.h"

namespace aiter_like {

template <class Policy>
struct Sm90Prefill {
  using X = typename Policy::Element;
  using Mask = typename Policy::Mask;
  using ScoreMod = typename Policy::ScoreMod;
  using Params = Sm90PrefillParams;
  using Format = typename Policy::Format;
  using Shared = Sm90PrefillShared<Policy>;
  using QkElement = typename Shared::QkElement;
  using PvElement = typename Shared::PvElement;
  using Producer = Sm90PrefillProducer<Policy>;
  using Layout = AccumulatorLayout;

  static constexpr int kKeyDim = Shared::kKeyDim, kValueDim = Shared::kValueDim;
  static constexpr int kThreads = (Shared::kConsumers + 1 + Shared::kHasFp8) * kWarpgroup,
                       kKeys = Shared::kKeys;
  static constexpr int kProducerRegisters = Shared::kHasFp8 ? 56 : 72, kConverterRegisters = 40;
  static constexpr int kConsumerRegisters = Shared::kHasFp8 ? 208 : 216;
  static constexpr int kKeySteps = kKeyDim * sizeof(QkElement) / 32, kValueSteps = kKeys / 16;
  // ptxas refuses the widest wgmma in a block of 512 threads.
  static constexpr int kPieceColumns = Shared::kHasFp8 ? std::min(kValueDim, 128) : kValueDim;
  static constexpr int kEarlySteps = kValueSteps / 2;  // of P V, before Q K
  static constexpr int kFirstTurn = Producer::kNamedBarrier + 1, kFirstOwnBarrier = kFirstTurn + 2;
  static constexpr bool kConvertsQueries =
      std::is_same_v<X, bf16> && std::is_same_v<QkElement, fp16>;

  using Scores = ptx::Accumulator<kKeys>;
  using Softmax = OnlineSoftmax<Layout>;

  static void launch(const AttentionParams& p, const Stream& stream) {
    constexpr int kWarpKeys = Shared::kWarpKeys, kSwizzleRows = 8;
    const PageTable& all = p.page_table;
    const int rows = all.is_ragged ? all.entries : all.page_size.divisor;
    const int box_rows = all.is_ragged ? kWarpKeys : std::gcd(rows, kWarpKeys);
    const int64_t sizes[] = {all.is_ragged ? 1 : all.pages.size, rows, p.requests.head_sets};

    bool uses_tma = box_rows >= kSwizzleRows && rows >= box_rows;
    for (int axis = 0; axis < 3; ++axis) {
      const bool is_repeated = p.k.byte_stride[axis] == 0 || p.v.byte_stride[axis] == 0;
      uses_tma &= sizes[axis] == 1 || (sizes[axis] > 1 && !is_repeated);
    }
    const auto map_of = [&](const Strided<3>& cache, int row_bytes) {
      return ptx::tensor_map(stream.device, cache.data, row_bytes / 2,
                             {{sizes[1], cache.byte_stride[1], box_rows},
                              {sizes[2], cache.byte_stride[2], 1},
                              {sizes[0], cache.byte_stride[0], 1}});
    };
    Params params{p};
    if (uses_tma) {
      params = {p, box_rows, map_of(p.k, Shared::Keys::kStoredBytes),
                map_of(p.v, Shared::Values::kStoredBytes)};
    }
    params.is_cp_async = !uses_tma;

    const int group = p.group.divisor, heads = group * p.requests.head_sets;
    params.has_q_map = kWaveSize % group == 0 && p.requests.tokens >= kWaveSize / group &&
                       p.q.byte_stride[0] > 0 && p.q.byte_stride[1] > 0;
    if (params.has_q_map) {
      params.q_map = ptx::tensor_map(stream.device, p.q.data, Shared::Queries::kStoredBytes / 2,
                                     {{heads, p.q.byte_stride[1], group},
                                      {p.requests.tokens, p.q.byte_stride[0], kWaveSize / group}});
    }
    launch_kernel<Sm90Prefill>({p.schedule.shape.blocks()}, params, stream);
  }

  class Consumer {
   public:
    AL_DEVICE Consumer(const Params& p, Shared& shared, int index)
        : p_(p), shared_(shared), index_(index) {}

    AL_DEVICE void run() {
      if (!begin_item()) return;
      if (index_ == 1) pass_turn();
      Scores scores;
      fence_cp_async();
      issue_qk(scores);
      ptx::wgmma_wait<0>();
      modify_and_mask(scores);
      exact_softmax(scores, true);

      while (true) {
        const bool is_new_item = tiles_left_ == 0;
        if (is_new_item && !begin_item()) break;
        const bool may_be_plain = !is_new_item && !ScoreMod::is_active(p_);
        PipelineState<Shared::kStages> previous;
        bool is_plain, is_done;
        do {
          previous = state_;
          state_.advance();
          shared_.values_barriers[previous.stage].full.wait(previous.parity);
          fence_cp_async();
          await_turn();
          issue_pv<0, kEarlySteps>(previous);
          issue_qk(scores);
          issue_pv<kEarlySteps, kValueSteps>(previous);
          pass_turn();
          is_plain = !needs_mask() && may_be_plain;
          ptx::wgmma_wait<1>();
          ptx::pin(scores);
          is_done = is_plain && speculative_softmax(scores, previous);
        } while (is_done && tiles_left_ > 0);
        if (is_done) continue;

        if (!is_plain) modify_and_mask(scores);
        wait_for_pv(previous);
        if (is_new_item) store_results();
        exact_softmax(scores, is_new_item);
        sync_wave();  // without which ptxas takes the loop to be divergent
      }
      shared_.values_barriers[state_.stage].full.wait(state_.parity);
      ptx::fence_async_proxy();
      issue_pv<0, kValueSteps>(state_);
      wait_for_pv(state_);
      store_results();
      if (index_ == 0) await_turn();
    }

   private:
    AL_DEVICE int tile_row(int r) const {
      return index_ * SmemTileSw128::kRows + wave_id() % 4 * Layout::kRows + Layout::row(r);
    }

    // The item that was begun `age` items ago.
    AL_DEVICE const ScaledItem& item(int age) const {
      return shared_.items[index_][(items_ - 1 - age) % Shared::kItems];
    }

    AL_DEVICE CtaTile tile(int age) const { return CtaTile::of(p_, item(age), 1); }

    AL_DEVICE uint32_t query_stage() const { return (items_ - 1) % Shared::kQueryStages; }

    AL_DEVICE void await_turn() const {
      index_ ? ptx::sync_named<kFirstTurn + 1, 2 * kWarpgroup>()
             : ptx::sync_named<kFirstTurn, 2 * kWarpgroup>();
    }

    AL_DEVICE void pass_turn() const {
      index_ ? ptx::arrive_named<kFirstTurn, 2 * kWarpgroup>()
             : ptx::arrive_named<kFirstTurn + 1, 2 * kWarpgroup>();
    }

    AL_DEVICE bool begin_item() {
      if constexpr (kConvertsQueries) {
        for (int r = 0; r < 2; ++r) softmax_[r].row_max *= scale_log2_[r];  // for `store_results`
      }
      const uint32_t lap = items_++ / Shared::kQueryStages;
      shared_.queries_barriers[query_stage()][index_].full.wait(lap % 2);
      const CtaTile now = tile(0);
      if (uniform(now.tokens) == 0) return false;
      tiles_left_ = uniform(Shared::key_tiles(now));
      scale_log2_[0] = item(0).score_scale * kLog2E;
      if constexpr (kConvertsQueries) convert_queries();
      return true;
    }

    // From bf16 to fp16, in place.
    AL_DEVICE void convert_queries() {
      const uint32_t queries = shared_.queries[query_stage()][uniform(index_)].address();
      const auto for_each_step = [&](auto use) {
        AL_NO_UNROLL
        for (int first = 0; first < kKeySteps; first += 4) {
          const uint32_t subtile =
              queries + first / 4 * SmemTileSw128::kBytes + SmemTileSw128::ldmatrix_offset(0);
          Array<Array<uint32_t, 4>, 4> steps;
          AL_UNROLL
          for (int i = 0; i < 4; ++i) steps[i] = ptx::ldmatrix(subtile ^ i * 32);
          AL_UNROLL
          for (int i = 0; i < 4; ++i) use(subtile ^ i * 32, steps[i]);
        }
      };
      Array<Fp16Range, 2> ranges;
      for_each_step([&](uint32_t, const auto& pairs) {
        AL_UNROLL
        for (int i = 0; i < 4; ++i) ranges[i % 2].see(pairs[i]);
      });
      // Under a scale of 0, a hidden key's -inf would become NaN. Scores vanish under 2^-90 too.
      scale_log2_ = {fmaxf(scale_log2_[0] * ranges[0].settle(), 0x1p-90f),
                     fmaxf(scale_log2_[0] * ranges[1].settle(), 0x1p-90f)};
      for_each_step([&](uint32_t address, auto pairs) {
        AL_UNROLL
        for (int i = 0; i < 4; ++i) pairs[i] = ranges[i % 2].convert(pairs[i]);
        ptx::stmatrix(address, pairs);
      });
      ptx::fence_async_proxy();
      ptx::sync_named(kFirstOwnBarrier + index_, kWarpgroup);
    }

    AL_DEVICE float scale_log2(int r) const { return scale_log2_[kConvertsQueries ? r : 0]; }

    // Also for the values and queries that have been waited for.
    AL_DEVICE void fence_cp_async() const {
      if (!Shared::kHasFp8 && p_.is_cp_async) [[unlikely]] {
        shared_.keys_barriers[state_.stage].full.wait(state_.parity);
        ptx::fence_async_proxy();
      }
    }

    AL_DEVICE void issue_qk(Scores& scores) const {
      shared_.keys_barriers[state_.stage].full.wait(state_.parity);
      const Descriptor keys = shared_.keys[state_.stage].descriptor();
      // `uniform` keeps these descriptors from being hoisted into registers.
      const Descriptor queries = shared_.queries[query_stage()][uniform(index_)].descriptor();
      ptx::wgmma_begin();
      AL_UNROLL
      for (int step = 0; step < kKeySteps; ++step) {
        ptx::wgmma(QkElement{}, scores, queries + Shared::Queries::step_offset(step),
                   keys + Shared::Keys::step_offset(step), step > 0);
      }
      ptx::wgmma_commit();
    }

    template <int kBegin, int kEnd>
    AL_DEVICE void issue_pv(PipelineState<Shared::kStages> at) {
      const Descriptor values = shared_.values[at.stage].descriptor();
      if constexpr (kBegin == 0) {
        ptx::pin(output_);
        ptx::wgmma_begin();
      }
      AL_UNROLL
      for (int step = kBegin; step < kEnd; ++step) {
        AL_UNROLL
        for (int piece = 0; piece < kValueDim / kPieceColumns; ++piece) {
          using Pieces = Array<Array<Floats<kPieceColumns / 4>, kValueDim / kPieceColumns>, 2>;
          auto& rows = reinterpret_cast<Pieces&>(output_);
          ptx::Accumulator<kPieceColumns> sums{rows[0][piece], rows[1][piece]};
          const uint32_t offset =
              piece * kPieceColumns / SmemTileSw128::kColumns * Shared::Values::kSubtileBytes +
              step * 16 * SmemTileSw128::kRowBytes;
          ptx::wgmma_by_rows(PvElement{}, sums, probs_[step], values + offset,
                             step > 0 || has_output_);
          rows[0][piece] = sums[0], rows[1][piece] = sums[1];
        }
      }
      has_output_ = holds_values_ = true;
      ptx::wgmma_commit();
    }

    AL_DEVICE void wait_for_pv(PipelineState<Shared::kStages> at) {
      ptx::wgmma_wait<0>();
      ptx::pin(output_);
      if (holds_values_) shared_.values_barriers[at.stage].empty.arrive_as_warp();
      holds_values_ = false;
    }

    // Only the lane that releases a stage reads its metadata, which racecheck can follow.
    static AL_DEVICE uint32_t read_metadata(const void* word) {
      return uniform(lane_id() == 0 ? *static_cast<const int*>(word) : 0);
    }

    // A byte for each quarter of the tile.
    AL_DEVICE uint32_t needs_mask() const {
      return read_metadata(shared_.needs_mask[state_.stage]);
    }

    AL_DEVICE int first_key() const { return item(0).key_begin + (tiles_left_ - 1) * kKeys; }

    AL_DEVICE void mask(Scores& scores, uint32_t quarters) const {
      constexpr int kWarpKeys = Shared::kWarpKeys, kPerWord = kWarpKeys / 4;
      const CtaTile now = tile(0);
      const int first = first_key();
      const Array<typename Mask::Range, 2> ranges{Mask::range(p_, now, tile_row(0)),
                                                  Mask::range(p_, now, tile_row(1))};
      AL_UNROLL
      for (int word = 0; word < Shared::kProducerWarps; ++word) {
        if (!(quarters >> 8 * word & 1)) continue;
        const uint32_t valid = read_metadata(&shared_.valid[state_.stage][word]);
        AL_UNROLL
        for (int r = 0; r < 2; ++r) {
          const uint32_t visible = valid & ranges[r].bits_from(first + word * kWarpKeys);
          apply_mask<Layout, kPerWord>(scores[r], visible, word * kPerWord);
        }
      }
    }

    AL_DEVICE void release_keys() {
      shared_.keys_barriers[state_.stage].empty.arrive_as_warp();
      --tiles_left_;
      ptx::mbarrier_arrive(shared_.queries_barriers[query_stage()][index_].empty.address(),
                           tiles_left_ == 0);
    }

    AL_DEVICE void modify_and_mask(Scores& scores) {
      ptx::pin(scores);
      if (ScoreMod::is_active(p_)) {
        AL_UNROLL
        for (int r = 0; r < 2; ++r) {
          ScoreMod::template apply<Layout>(p_, tile(0), tile_row(r), first_key(),
                                           scale_log2(r) * kLn2, scores[r]);
        }
      }
      if (const uint32_t quarters = needs_mask()) mask(scores, quarters);
      release_keys();
    }

    // Leaves the scores as they are, in case it fails. A step's P may be replaced once its P V is
    // done.
    AL_DEVICE bool speculative_softmax(const Scores& scores,
                                       PipelineState<Shared::kStages> previous) {
      Array<SpeculativeSoftmax<kKeys / 4>, 2> rows{
          {{softmax_[0].row_max * scale_log2(0)}, {softmax_[1].row_max * scale_log2(1)}}};
      const auto fails = [&] { return ballot(rows[0].fails() | rows[1].fails()); };
      release_keys();
      AL_UNROLL
      for (int step = 0; step < kValueSteps; ++step) {
        if (step == kEarlySteps) {
          if (fails()) return false;  // a branch keeps ptxas from waiting any sooner
          wait_for_pv(previous);
        }
        ptx::Accumulator<16> probs;
        AL_UNROLL
        for (int i = 0; i < 8; ++i) {
          const int r = i / 4, at = step * 4 + i % 4;
          probs[r][i % 4] = rows[r].exponentiate(scores[r][at], scale_log2(r), at == 0);
        }
        probs_[step] = to_operand<PvElement>(probs, 0);
      }
      if (fails()) return false;
      softmax_[0].row_sum += rows[0].sum, softmax_[1].row_sum += rows[1].sum;
      return true;
    }

    AL_DEVICE void exact_softmax(Scores& scores, bool is_new_item) {
      if (is_new_item) softmax_ = {};
      const Floats<2> factors{softmax_[0].update(scores[0], scale_log2(0)),
                              softmax_[1].update(scores[1], scale_log2(1))};
      AL_UNROLL
      for (int step = 0; step < kValueSteps; ++step)
        probs_[step] = to_operand<PvElement>(scores, step);
      if (is_new_item || !ballot(factors[0] != 1 || factors[1] != 1)) return;
      output_ = {output_[0] * factors[0], output_[1] * factors[1]};
    }

    // Results pass through shared memory, so that 8 lanes store 128 bytes of one row.
    AL_DEVICE void store_results() {
      const CtaTile done = tile(1);
      const ScaledItem& scales = item(1);
      const int my_row = tile_row(0) - Layout::row(0) + lane_id() % Layout::kRows;
      const RowOutput place = done.output(p_, my_row);
      const bool exists = my_row < done.rows;
      Floats<2> lse, factors;
      AL_UNROLL
      for (int r = 0; r < 2; ++r) {
        const auto result =
            softmax_[r].finish(kConvertsQueries ? kLn2 : scales.score_scale, scales.value_scale);
        lse[r] = result.lse, factors[r] = result.factor;
      }
      if (ballot(place.lse || place.sink)) {
        const Floats<2> pair = shuffle(lse, lane_id() % 8 * 4);
        const float mine = lane_id() & 8 ? pair[1] : pair[0];
        if (exists && place.lse && lane_id() < Layout::kRows) *place.lse = mine;
        const float share = exists ? share_beside_sink(place.sink, 0, mine) : 0;
        factors =
            factors * Floats<2>{shuffle(share, Layout::row(0)), shuffle(share, Layout::row(1))};
      }
      output_ = {output_[0] * factors[0], output_[1] * factors[1]};
      const SmemTileSw128& subtile = shared_.results[index_];
      const int chunk = lane_id() % 8,
                rows_left = done.rows - my_row + lane_id() % 16 - lane_id() / 8;
      const bool is_fp8 = Format::has_fp8_output(p_, done);
      Array<char*, 4> to;
      AL_UNROLL
      for (int i = 0; i < 4; ++i) {
        to[i] = shuffle(static_cast<char*>(place.values), i * 4 + lane_id() / 8) +
                chunk * (is_fp8 ? 8 : 16);
      }
      AL_UNROLL
      for (int column = 0; column < kValueDim; column += SmemTileSw128::kColumns) {
        AL_UNROLL
        for (int step = 0; step < 4; ++step) {
          ptx::stmatrix(ptx::shared_address(&subtile) + SmemTileSw128::ldmatrix_offset(step),
                        to_operand<X>(output_, column / 16 + step));
        }
        sync_wave();
        constexpr int kAtOnce = kPieceColumns < kValueDim ? 1 : 4;  // as registers allow
        AL_UNROLL
        for (int first = 0; first < 4; first += kAtOnce) {
          Array<Packed<X, 8>, kAtOnce> runs;
          AL_UNROLL
          for (int i = 0; i < kAtOnce; ++i) {
            const int row = wave_id() % 4 * Layout::kRows + (first + i) * 4 + lane_id() / 8;
            runs[i] = load<8>(
                reinterpret_cast<const X*>(subtile.bytes + SmemTileSw128::offset(row, chunk)));
          }
          sync_wave();
          AL_UNROLL
          for (int i = 0; i < kAtOnce; ++i) {
            if ((first + i) * 4 >= rows_left) continue;
            if (is_fp8) {
              store(reinterpret_cast<fp8*>(to[first + i]) + column,
                    quantize_output(p_.output, widen(runs[i]), kNativeE4M3));
            } else {
              store(reinterpret_cast<X*>(to[first + i]) + column, runs[i]);
            }
          }
        }
      }
      has_output_ = false;
    }

    const Params& p_;
    Shared& shared_;
    const int index_;
    uint32_t items_ = 0;
    int tiles_left_;
    bool has_output_ = false;  // else the next product overwrites `output_`
    bool holds_values_ = false;
    Floats<2> scale_log2_{1, 1};  // the second is only for converted queries
    PipelineState<Shared::kStages> state_;
    Array<Softmax, 2> softmax_;
    Array<Array<uint32_t, 4>, kValueSteps> probs_;
    ptx::Accumulator<kValueDim> output_{};
  };

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    if (threadIdx.x < Shared::kProducerWarps) shared.init_barriers();
    if (threadIdx.x < 2 && p.box_rows) ptx::prefetch_tensor_map(threadIdx.x ? p.v_map : p.k_map);
    sync_block();
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role == Shared::kConsumers) {
      ptx::release_registers<kProducerRegisters>();
      Producer(p, shared).run();
    } else if (Shared::kHasFp8 && role > Shared::kConsumers) {
      ptx::release_registers<kConverterRegisters>();
      if constexpr (Shared::kHasFp8) Sm90PrefillConverter(shared).run();
    } else {
      ptx::claim_registers<kConsumerRegisters>();
      Consumer(p, shared, role).run();
    }
  }
};

}  // namespace aiter_like
