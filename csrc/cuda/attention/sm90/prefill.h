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

#include <ptx/tanh.h>

#include <numeric>

#include "attention/sm90/converter.h"
#include "attention/sm90/producer.h"

namespace aiter_like {

template <class Policy, int kKeyDim, int kValueDim>
struct Sm90PrefillOfWidth {
  using X = typename Policy::Element;
  using Mask = typename Policy::Mask;
  using ScoreMod = typename Policy::ScoreMod;
  using Params = Sm90PrefillParams;
  using Format = typename Policy::Format;
  using Shared = Sm90PrefillShared<Policy, kKeyDim, kValueDim>;
  using QkElement = typename Shared::QkElement;
  using PvElement = typename Shared::PvElement;
  using Layout = AccumulatorLayout;

  static constexpr int kThreads = (Shared::kConsumers + 1 + Shared::kHasFp8) * kWarpgroup,
                       kKeys = Shared::kKeys;
  static constexpr int kProducerRegisters = 56, kConverterRegisters = 40;
  static constexpr int kConsumerRegisters = Shared::kHasFp8 ? 208 : 224;
  static constexpr int kKeySteps = kKeyDim * sizeof(QkElement) / 32, kValueSteps = kKeys / 16;
  static constexpr bool kSharesRows = Shared::kQueryTiles == 1;
  static constexpr int kColumns = kSharesRows ? kValueDim / 2 : kValueDim;  // of one consumer
  // ptxas refuses the widest wgmma in a block of 512 threads.
  static constexpr int kPieceColumns = Shared::kHasFp8 ? std::min(kColumns, 128) : kColumns;
  static constexpr int kEarlySteps = kValueSteps / 2;  // of P V, before Q K
  static constexpr int kFirstTurn = 1;                 // a named barrier
  static constexpr bool kConvertsQueries = Shared::kConvertsQueries;

  using Scores = ptx::Accumulator<kKeys>;
  using Softmax = OnlineSoftmax<Layout>;

  static RowSource cache_source(const AttentionParams& p, int device, const Strided<3>& cache,
                                int row_bytes) {
    constexpr int kSwizzleRows = 8;
    const PageTable& all = p.page_table;
    const int rows = all.is_ragged ? all.entries : all.page_size.divisor;
    const int box_rows = all.is_ragged ? kBlockRows : std::gcd(rows, kBlockRows);
    const int64_t sizes[] = {all.is_ragged ? 1 : all.pages.size, rows, p.requests.head_sets};
    bool uses_tma = box_rows >= kSwizzleRows && rows >= box_rows;
    for (int axis = 0; axis < 3; ++axis) {
      const bool is_repeated = p.k.byte_stride[axis] == 0 || p.v.byte_stride[axis] == 0;
      uses_tma &= sizes[axis] == 1 || (sizes[axis] > 1 && !is_repeated);
    }
    if (!uses_tma) return {.chunks = row_bytes / 16};
    return {ptx::tensor_map(device, cache.data, row_bytes / 2,
                            {{sizes[1], cache.byte_stride[1], box_rows},
                             {sizes[2], cache.byte_stride[2], 1},
                             {sizes[0], cache.byte_stride[0], 1}}),
            box_rows, row_bytes / 16};
  }

  // A box is all heads of a group, for as many tokens as fill a block.
  static RowSource query_source(const AttentionParams& p, int device, int row_bytes) {
    const int group = p.group.divisor, tokens = kBlockRows / group;
    const bool uses_tma = kBlockRows % group == 0 && p.requests.tokens >= tokens &&
                          p.q.byte_stride[0] > 0 && p.q.byte_stride[1] > 0;
    if (!uses_tma) return {.chunks = row_bytes / 16};
    return {ptx::tensor_map(device, p.q.data, row_bytes / 2,
                            {{group * p.requests.head_sets, p.q.byte_stride[1], group},
                             {p.requests.tokens, p.q.byte_stride[0], tokens}}),
            kBlockRows, row_bytes / 16};
  }

  static void launch(const AttentionParams& p, const Stream& stream) {
    constexpr int kStoredBytes = sizeof(typename Shared::Stored);
    const Params params{p, query_source(p, stream.device, kKeyDim * sizeof(QkElement)),
                        cache_source(p, stream.device, p.k, kKeyDim * kStoredBytes),
                        cache_source(p, stream.device, p.v, p.output.width * kStoredBytes),
                        p.soft_cap > 0 ? 1 / p.soft_cap : 0};
    launch_kernel<Sm90PrefillOfWidth>({p.schedule.shape.blocks()}, params, stream);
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
      flags_ = read_metadata(&key_tile().flags);
      ptx::wgmma_wait<0>();
      modify_and_mask(scores);
      exact_softmax(scores, true);

      while (true) {
        const bool is_new_item = flags_ & KeyTile::kIsLast;
        if (is_new_item && !begin_item()) break;
        const bool speculates = !is_new_item && may_speculate();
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
          flags_ = read_metadata(&key_tile().flags);
          is_plain = speculates && !(flags_ & (KeyTile::kNeedsMask | KeyTile::kIsModified));
          ptx::wgmma_wait<1>();
          ptx::pin(scores);
          is_done = is_plain && (release_keys(), speculative_softmax(scores, previous));
        } while (is_done && !(flags_ & KeyTile::kIsLast));
        if (!is_plain) {
          modify_and_mask(scores);
          is_done = speculates && speculative_softmax(scores, previous);
        }
        if (is_done) continue;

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
    AL_DEVICE int query_tile() const { return kSharesRows ? 0 : index_; }
    AL_DEVICE int first_column() const { return kSharesRows ? index_ * kColumns : 0; }

    AL_DEVICE int tile_row(int r) const {
      return query_tile() * SmemTileSw128::kRows + wave_id() % 4 * Layout::kRows + Layout::row(r);
    }

    // The item that was begun `age` items ago.
    AL_DEVICE const ScaledItem& item(int age) const {
      return shared_.items[(items_ - 1 - age) % Shared::kItems];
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

    AL_DEVICE TileBarriers& query_barriers() const {
      return shared_.queries_barriers[query_stage()][query_tile()];
    }

    AL_DEVICE const KeyTile& key_tile() const { return shared_.key_tiles[state_.stage]; }

    AL_DEVICE bool has_cap() const { return p_.inverse_cap > 0; }

    // Of Q K. Under a scale of 0, a hidden key's -inf would become NaN, and scores vanish under
    // 2^-90 too.
    AL_DEVICE float score_scale(int r) const {
      if constexpr (!kConvertsQueries) return item(0).score_scale;
      const int exponent = shared_.query_exponents[query_stage()][tile_row(r)];
      return fmaxf(item(0).score_scale * power_of_two(exponent), 0x1p-90f);
    }

    AL_DEVICE bool begin_item() {
      for (int r = 0; r < 2; ++r) softmax_[r].row_max *= scale_log2(r);  // for `store_results`
      const uint32_t lap = items_++ / Shared::kQueryStages;
      query_barriers().full.wait(lap % 2);
      if (uniform(item(0).tokens) == 0) return false;
      for (int r = 0; r < 2; ++r)
        scale_log2_[r] = (has_cap() ? p_.soft_cap : score_scale(r)) * kLog2E;
      return true;
    }

    AL_DEVICE float scale_log2(int r) const { return scale_log2_[kConvertsQueries ? r : 0]; }

    // Also for the values that have been waited for.
    AL_DEVICE void fence_cp_async() const {
      if (!Shared::Keys::kIsWidened && !p_.keys.box_rows) [[unlikely]] {
        shared_.keys_barriers[state_.stage].full.wait(state_.parity);
        ptx::fence_async_proxy();
      }
    }

    AL_DEVICE void issue_qk(Scores& scores) const {
      shared_.keys_barriers[state_.stage].full.wait(state_.parity);
      const Descriptor keys = shared_.keys[state_.stage].descriptor();
      // `uniform` keeps these descriptors from being hoisted into registers.
      const Descriptor queries = shared_.queries[query_stage()][uniform(query_tile())].descriptor();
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
      Descriptor values = shared_.values[at.stage].descriptor();
      values.low += first_column() / SmemTileSw128::kColumns * Shared::Values::kSubtileBytes >> 4;
      if constexpr (kBegin == 0) {
        ptx::pin(output_);
        ptx::wgmma_begin();
      }
      AL_UNROLL
      for (int step = kBegin; step < kEnd; ++step) {
        AL_UNROLL
        for (int piece = 0; piece < kColumns / kPieceColumns; ++piece) {
          using Pieces = Array<Array<Floats<kPieceColumns / 4>, kColumns / kPieceColumns>, 2>;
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

    AL_DEVICE void mask(Scores& scores) const {
      constexpr int kPerBlock = kBlockRows / 4;
      const CtaTile now = tile(0);
      const int first = read_metadata(&key_tile().first_key);
      const Array<typename Mask::Range, 2> ranges{Mask::range(p_, now, tile_row(0)),
                                                  Mask::range(p_, now, tile_row(1))};
      AL_UNROLL
      for (int block = 0; block < Shared::kBlocks; ++block) {
        if (!(flags_ >> block & 1)) continue;
        const uint32_t valid = read_metadata(&key_tile().valid[block]);
        AL_UNROLL
        for (int r = 0; r < 2; ++r) {
          const uint32_t visible = valid & ranges[r].bits_from(first + block * kBlockRows);
          apply_mask<Layout, kPerBlock>(scores[r], visible, block * kPerBlock);
        }
      }
    }

    // Leaves tanh, which `scale_log2_` multiplies by the cap.
    AL_DEVICE void cap(Scores& scores) const {
      AL_UNROLL
      for (int r = 0; r < 2; ++r) {
        const float inward = score_scale(r) * p_.inverse_cap;
        AL_UNROLL
        for (int i = 0; i < kKeys / 4; ++i) scores[r][i] = ptx::tanh(scores[r][i] * inward);
      }
    }

    // And the queries, after their last use.
    AL_DEVICE void release_keys() {
      shared_.keys_barriers[state_.stage].empty.arrive_as_warp();
      ptx::mbarrier_arrive(query_barriers().empty.address(), flags_ & KeyTile::kIsLast);
    }

    AL_DEVICE void modify_and_mask(Scores& scores) {
      ptx::pin(scores);
      if (has_cap()) cap(scores);
      if (flags_ & KeyTile::kNeedsMask) mask(scores);
      release_keys();
    }

    // The bet is lost from the start while a row has seen no key.
    AL_DEVICE bool may_speculate() const {
      const auto fails = [&](int r) {
        return SpeculativeSoftmax<1>{softmax_[r].row_max * scale_log2(r)}.fails();
      };
      return !ballot(fails(0) | fails(1));
    }

    // Leaves the scores as they are, in case it fails. A step's P may be replaced once its P V is
    // done.
    AL_DEVICE bool speculative_softmax(const Scores& scores,
                                       PipelineState<Shared::kStages> previous) {
      Array<SpeculativeSoftmax<kKeys / 4>, 2> rows{
          {{softmax_[0].row_max * scale_log2(0)}, {softmax_[1].row_max * scale_log2(1)}}};
      const auto fails = [&] { return ballot(rows[0].fails() | rows[1].fails()); };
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
        const auto result = softmax_[r].finish(kLn2, scales.value_scale);
        lse[r] = result.lse, factors[r] = result.factor;
      }
      if (ballot(place.lse || place.sink)) {
        const Floats<2> pair = shuffle(lse, lane_id() % 8 * 4);
        const float mine = lane_id() & 8 ? pair[1] : pair[0];
        if (exists && place.lse && lane_id() < Layout::kRows && first_column() == 0)
          *place.lse = mine;
        const float share = exists ? share_beside_sink(place.sink, 0, mine) : 0;
        factors =
            factors * Floats<2>{shuffle(share, Layout::row(0)), shuffle(share, Layout::row(1))};
      }
      output_ = {output_[0] * factors[0], output_[1] * factors[1]};
      const SmemTileSw128& subtile = shared_.results[index_];
      const int chunk = lane_id() % 8,
                rows_left = done.rows - my_row + lane_id() % 16 - lane_id() / 8;
      const int columns_left = p_.output.width - first_column() - chunk * 8;
      const bool is_fp8 = Format::has_fp8_output(p_, done);
      Array<char*, 4> to;
      AL_UNROLL
      for (int i = 0; i < 4; ++i) {
        to[i] = shuffle(static_cast<char*>(place.values), i * 4 + lane_id() / 8) +
                (first_column() + chunk * 8) * (is_fp8 ? 1 : 2);
      }
      AL_UNROLL
      for (int column = 0; column < kColumns; column += SmemTileSw128::kColumns) {
        AL_UNROLL
        for (int step = 0; step < 4 && column + step * 16 < kColumns; ++step) {
          ptx::stmatrix(ptx::shared_address(&subtile) + SmemTileSw128::ldmatrix_offset(step),
                        to_operand<X>(output_, column / 16 + step));
        }
        sync_wave();
        constexpr int kAtOnce = kPieceColumns < kColumns ? 1 : 4;  // as registers allow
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
            if ((first + i) * 4 >= rows_left || column >= columns_left) continue;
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
    uint32_t flags_;           // of the latest KeyTile
    bool has_output_ = false;  // else the next product overwrites `output_`
    bool holds_values_ = false;
    Floats<2> scale_log2_{1, 1};  // the second is only for converted queries
    PipelineState<Shared::kStages> state_;
    Array<Softmax, 2> softmax_;
    Array<Array<uint32_t, 4>, kValueSteps> probs_;
    ptx::Accumulator<kColumns> output_{};
  };

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    if (threadIdx.x < 4) shared.init_barriers();
    if (threadIdx.x < 3) {
      const RowSource& source = threadIdx.x == 0 ? p.queries : threadIdx.x == 1 ? p.keys : p.values;
      if (source.box_rows) ptx::prefetch_tensor_map(source.map);
    }
    sync_block();
    const int role = uniform(threadIdx.x / kWarpgroup);
    if (role == Shared::kConsumers) {
      ptx::release_registers<kProducerRegisters>();
      Sm90PrefillProducer<Policy, Shared>(p, shared).run();
    } else if (Shared::kHasFp8 && role > Shared::kConsumers) {
      ptx::release_registers<kConverterRegisters>();
      if constexpr (Shared::kHasFp8) Sm90PrefillConverter(shared).run();
    } else {
      ptx::claim_registers<kConsumerRegisters>();
      Consumer(p, shared, role).run();
    }
  }
};

template <class Policy>
using Sm90Prefill = Sm90PrefillOfWidth<Policy, AL_KEY_DIM, AL_VALUE_DIM>;

}  // namespace aiter_like
