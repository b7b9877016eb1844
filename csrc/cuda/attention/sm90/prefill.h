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
#include "attention/sm90/scores.h"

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
  // These two share 96 registers, in whichever way neither spills.
  static constexpr int kConverterRegisters = Shared::kHasNvfp4 && kValueDim > 128 ? 48 : 40;
  static constexpr int kProducerRegisters = 96 - kConverterRegisters;
  static constexpr int kConsumerRegisters = Shared::kHasFp8 ? 208 : 224;
  static constexpr int kKeySteps = kKeyDim * sizeof(QkElement) / 32, kValueSteps = kKeys / 16;
  static constexpr bool kSharesRows = Shared::kQueryTiles == 1;
  static constexpr int kColumns = kSharesRows ? kValueDim / 2 : kValueDim;  // of one consumer
  // ptxas refuses the widest wgmma in a block of 512 threads.
  static constexpr int kPieceColumns = Shared::kHasFp8 ? std::min(kColumns, 128) : kColumns;
  // Of P V, before Q K. On an H200, narrow heads gain 1 to 4% from starting their softmax sooner.
  static constexpr int kEarlySteps = kValueSteps / (kValueDim <= 80 ? 4 : 2);
  // An item's first tile finds its maximum and then speculates too. Narrow heads lose by that.
  static constexpr bool kSpeculatesFirst = kKeyDim > 64 && !Shared::kLacksRegisters;
  // Options are loaded during Q K, and applied in the inner loop.
  static constexpr bool kModifiesEarly = Shared::kHasOptions && !Shared::kLacksRegisters;
  static constexpr int kFirstTurn = 1;  // a named barrier
  static constexpr bool kConvertsQueries = Shared::kConvertsQueries;
  static constexpr bool kIsInvariant = Policy::kFeatures & kInvariant;

  using Scores = ptx::Accumulator<kKeys>;
  using Modifier = Sm90PrefillScores<Policy, Shared>;
  using Results = Array<SoftmaxResult, 2>;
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
    const int bits = p.k.dtype == DType::kE2M1x2 ? 4 : 8 * sizeof(typename Shared::Stored);
    const auto& steps = p.bias.rows.byte_stride;
    const uint64_t bias_bits = uintptr_t(p.bias.rows.data) | steps[0] | steps[1] | steps[2];
    const Params params{
        p,
        query_source(p, stream.device, p.key_dim * sizeof(QkElement)),
        cache_source(p, stream.device, p.k, p.key_dim * bits / 8),
        cache_source(p, stream.device, p.v, p.output.width * bits / 8),
        p.soft_cap > 0 ? 1 / p.soft_cap : 0,
        bias_bits % 16 == 0,
        p.bias && p.bias.rows.dtype != DType::kF32 && p.soft_cap == 0 && !p.alibi.slopes};
    launch_kernel<Sm90PrefillOfWidth>({p.schedule.shape.blocks()}, params, stream);
  }

  class Consumer {
   public:
    AL_DEVICE Consumer(const Params& p, Shared& shared, int index)
        : p_(p), shared_(shared), index_(index) {}

    AL_DEVICE void run() {
      if (index_ == 1) pass_turn();
      while (true) {
        const bool is_new_item = flags_ & KeyTile::kIsLast;
        if (is_new_item) begin_item();
        const bool speculates = !is_new_item && may_speculate();
        Scores scores;
        BlockMask mask;
        bool is_plain, is_done;
        do {
          keys_.advance(), values_.advance();
          shared_.values_barriers[values_.stage].full.wait(values_.parity);
          fence_gathered();
          if (Shared::kLacksRegisters) mask = prepare_before_qk();
          await_turn();
          issue_pv<0, kEarlySteps>();
          issue_qk(scores);
          issue_pv<kEarlySteps, kValueSteps>();
          pass_turn();
          if (!Shared::kLacksRegisters) read_flags();
          is_plain = speculates && (kModifiesEarly || is_unchanged());
          if (Shared::kHasOptions && !Shared::kHasFp8 && flags_ & KeyTile::kIsOnlyBiased) {
            add_only_bias(scores);
          } else if (kModifiesEarly && !is_unchanged()) {
            mask = modifier().prepare();
            wait_for_qk(scores);
            modify_and_mask(mask, scores);
          } else {
            wait_for_qk(scores);
          }
          is_done = is_plain && (release_keys(), speculative_softmax(scores));
        } while (is_done && !(flags_ & KeyTile::kIsLast));
        if (!is_plain && speculates && is_only_capped() && speculative_softmax<true>(scores)) {
          release_keys();
          continue;
        }
        if (!is_plain) {
          if (!kModifiesEarly) modify_and_mask(mask, scores);
          release_keys();
          if (!kSpeculatesFirst) is_done = speculates && speculative_softmax(scores);
        }
        if (!kSpeculatesFirst && is_done) continue;
        const Results results = is_new_item ? finish_rows() : Results{};
        if (kSpeculatesFirst && !is_plain && !(flags_ & KeyTile::kIsEnd)) {
          for (int r = 0; r < 2 && is_new_item; ++r)
            softmax_[r].update_max(largest(scores[r]), scale_log2(r));
          is_done = may_speculate() && speculative_softmax(scores);
        }

        // The softmax comes first, since P takes half the registers of the scores.
        if (!is_done) {
          wait_for_pv();
          flags_& KeyTile::kIsEnd ? void(probs_ = {}) : exact_softmax(scores, is_new_item);
        }
        if (is_new_item && items_ > 1) store_results(results);
        if (flags_ & KeyTile::kIsEnd) break;
        sync_wave();  // without which ptxas takes the loop to be divergent
      }
      if (index_ == 0) await_turn();
    }

   private:
    AL_DEVICE int query_tile() const { return kSharesRows ? 0 : index_; }
    AL_DEVICE int first_column() const { return kSharesRows ? index_ * kColumns : 0; }

    // The first of a thread's warp.
    static AL_DEVICE int first_row_of(uint32_t thread) {
      return thread / kWaveSize % (4 * Shared::kQueryTiles) * Layout::kRows;
    }

    static AL_DEVICE uint32_t tile_row(int r) {
      const uint32_t thread = ptx::opaque(threadIdx.x);
      return first_row_of(thread) + thread % kWaveSize / 4 + 8 * r;
    }

    // The item that was begun `age` items ago.
    AL_DEVICE const ScaledItem& item(int age) const {
      return shared_.items[(items_ + Shared::kItems - 1 - age) % Shared::kItems];
    }

    AL_DEVICE CtaTile tile(int age) const { return CtaTile::of(p_, item(age), 1); }

    AL_DEVICE void await_turn() const {
      index_ ? ptx::sync_named<kFirstTurn + 1, 2 * kWarpgroup>()
             : ptx::sync_named<kFirstTurn, 2 * kWarpgroup>();
    }

    AL_DEVICE void pass_turn() const {
      index_ ? ptx::arrive_named<kFirstTurn, 2 * kWarpgroup>()
             : ptx::arrive_named<kFirstTurn + 1, 2 * kWarpgroup>();
    }

    AL_DEVICE TileBarriers& query_barriers() const {
      return shared_.queries_barriers[query_stage_];
    }

    AL_DEVICE void read_flags() { flags_ = read_metadata(&shared_.key_tiles[keys_.stage].flags); }

    AL_DEVICE bool is_unchanged() const {
      return !(flags_ & (KeyTile::kNeedsMask | KeyTile::kIsModified));
    }

    AL_DEVICE bool is_only_capped() const {
      return !Shared::kHasOptions && !(flags_ & KeyTile::kNeedsMask);
    }

    AL_DEVICE Modifier modifier() const {
      const uint32_t slot = (items_ - 1) % Shared::kOptionStages;
      return {
          p_,     shared_,         item(0), shared_.options[slot], shared_.key_tiles[keys_.stage],
          flags_, int(tile_row(0))};
    }

    AL_DEVICE bool has_cap() const { return p_.inverse_cap > 0; }

    // Of Q K. Under a scale of 0, a hidden key's -inf would become NaN, and scores vanish under
    // 2^-90 too.
    AL_DEVICE float score_scale(int r) const {
      if constexpr (!kConvertsQueries) return item(0).score_scale;
      const int exponent =
          shared_.query_exponents[query_stage_][tile_row(r) % SmemTileSw128::kRows];
      return fmaxf(item(0).score_scale * power_of_two(exponent), 0x1p-90f);
    }

    AL_DEVICE void begin_item() {
      for (int r = 0; r < 2; ++r) softmax_[r].row_max *= scale_log2(r);  // for `store_results`
      const uint32_t index = items_++ * Shared::kQueryTiles + query_tile();
      query_stage_ = index % Shared::kQueryStages;
      query_barriers().full.wait(index / Shared::kQueryStages % 2);
      for (int r = 0; r < 2; ++r)
        scale_log2_[r] = (has_cap() ? p_.soft_cap : score_scale(r)) * kLog2E;
    }

    AL_DEVICE float scale_log2(int r) const { return scale_log2_[kConvertsQueries ? r : 0]; }

    // The fence after cp.async is also for the values that have been waited for.
    AL_DEVICE void fence_gathered() const {
      if (Shared::Keys::kIsWidened || p_.keys.box_rows) return;
      shared_.keys_barriers[keys_.stage].full.wait(keys_.parity);
      ptx::fence_async_proxy();
    }

    AL_DEVICE BlockMask prepare_before_qk() {
      shared_.keys_barriers[keys_.stage].full.wait(keys_.parity);
      read_flags();
      return is_unchanged() ? BlockMask{} : modifier().prepare();
    }

    AL_DEVICE void issue_qk(Scores& scores) const {
      if (!Shared::kLacksRegisters) shared_.keys_barriers[keys_.stage].full.wait(keys_.parity);
      const Descriptor keys = shared_.keys[keys_.stage].descriptor();
      // `uniform` keeps these descriptors from being hoisted into registers.
      const Descriptor queries = shared_.queries[uniform(query_stage_)].descriptor();
      ptx::wgmma_begin();
      AL_UNROLL
      for (int step = 0; step < kKeySteps; ++step) {
        ptx::wgmma(QkElement{}, scores, queries + Shared::Queries::step_offset(step),
                   keys + Shared::Keys::step_offset(step), step > 0);
      }
      ptx::wgmma_commit();
    }

    template <int kBegin, int kEnd>
    AL_DEVICE void issue_pv() {
      Descriptor values = shared_.values[values_.stage].descriptor();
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

    AL_DEVICE void wait_for_pv() {
      ptx::wgmma_wait<0>();
      ptx::pin(output_);
      if (holds_values_) shared_.values_barriers[values_.stage].empty.arrive_as_warp();
      holds_values_ = false;
    }

    // And the queries, after their last use.
    AL_DEVICE void release_keys() {
      sync_wave();
      ptx::mbarrier_arrive(shared_.keys_barriers[keys_.stage].empty.address(),
                           lane_id() < KeyTile::kReaders);
      ptx::mbarrier_arrive(query_barriers().empty.address(), flags_ & KeyTile::kIsLast);
    }

    static AL_DEVICE void wait_for_qk(Scores& scores) {
      ptx::wgmma_wait<1>();
      ptx::pin(scores);
    }

    // Each branch that this leaves out would cost some 50 cycles.
    AL_DEVICE void add_only_bias(Scores& scores) const {
      const int first_key = read_metadata(&shared_.key_tiles[keys_.stage].at);
      const auto bias =
          modifier().template bias<X>(first_key + lane_id() % Shared::kBlocks * kBlockRows);
      const Floats<2> factors = bias_factors();
      wait_for_qk(scores);
      bias.add(factors, scores);
    }

    AL_DEVICE Floats<2> bias_factors() const {
      return {fast_reciprocal(scale_log2(0) * kLn2), fast_reciprocal(scale_log2(1) * kLn2)};
    }

    AL_DEVICE void modify_and_mask(const BlockMask& mask, Scores& scores) {
      const Modifier tile = modifier();
      if (!kModifiesEarly) ptx::pin(scores);
      if (flags_ & KeyTile::kIsModified) {
        tile.apply(mask, [&](int r) { return score_scale(r); }, bias_factors(), scores);
      }
      if (flags_ & KeyTile::kNeedsMask)
        tile.hide(Shared::kHasOptions ? mask : tile.prepare(), scores);
    }

    // The bet is lost from the start while a row has seen no key. A warp's rows win or lose it
    // together, so their bits would depend on each other.
    AL_DEVICE bool may_speculate() const {
      if (kIsInvariant && p_.is_invariant) return false;
      const auto fails = [&](int r) {
        return SpeculativeSoftmax<1>{softmax_[r].row_max * scale_log2(r)}.fails();
      };
      return !ballot(fails(0) | fails(1));
    }

    // Leaves the scores as they are, in case it fails. A step's P may be replaced once its P V is
    // done. With kCaps it applies the cap too, whose multiplies then hide behind the exponentials.
    template <bool kCaps = false>
    AL_DEVICE bool speculative_softmax(const Scores& scores) {
      const Floats<2> inward{score_scale(0) * p_.inverse_cap, score_scale(1) * p_.inverse_cap};
      Array<SpeculativeSoftmax<kKeys / 4>, 2> rows{
          {{softmax_[0].row_max * scale_log2(0)}, {softmax_[1].row_max * scale_log2(1)}}};
      const auto fails = [&] { return ballot(rows[0].fails() | rows[1].fails()); };
      AL_UNROLL
      for (int step = 0; step < kValueSteps; ++step) {
        if (step == kEarlySteps) {
          if (fails()) return false;  // a branch keeps ptxas from waiting any sooner
          wait_for_pv();
        }
        ptx::Accumulator<16> probs;
        AL_UNROLL
        for (int i = 0; i < 8; ++i) {
          const int r = i / 4, at = step * 4 + i % 4;
          const float score = kCaps ? ptx::tanh(scores[r][at] * inward[r]) : scores[r][at];
          probs[r][i % 4] = rows[r].exponentiate(score, scale_log2(r), at == 0);
        }
        probs_[step] = to_operand<PvElement>(probs, 0);
      }
      if (fails()) return false;
      softmax_[0].row_sum += rows[0].sum, softmax_[1].row_sum += rows[1].sum;
      return true;
    }

    AL_DEVICE void exact_softmax(Scores& scores, bool is_new_item) {
      const Floats<2> factors{softmax_[0].update(scores[0], scale_log2(0)),
                              softmax_[1].update(scores[1], scale_log2(1))};
      AL_UNROLL
      for (int step = 0; step < kValueSteps; ++step)
        probs_[step] = to_operand<PvElement>(scores, step);
      if (is_new_item || !ballot(factors[0] != 1 || factors[1] != 1)) return;
      output_ = {output_[0] * factors[0], output_[1] * factors[1]};
    }

    // Of the item before. The softmax starts afresh.
    AL_DEVICE Results finish_rows() {
      const Results results{softmax_[0].finish(kLn2, item(1).value_scale),
                            softmax_[1].finish(kLn2, item(1).value_scale)};
      softmax_ = {}, has_output_ = false;
      return results;
    }

    AL_DEVICE void fold(Results& results) {
      constexpr int kAtOnce = kColumns > 128 ? 16 : kColumns / 4;  // as registers allow
      auto& rows =
          reinterpret_cast<Array<Array<Floats<kAtOnce>, kColumns / 4 / kAtOnce>, 2>&>(output_);
      const int row = tile_row(0);
      const CtaTile done = tile(1);
      FoldState state(p_, ptx::opaque(threadIdx.x), Shared::kConsumers * kWarpgroup);
      AL_UNROLL
      for (int r = 0; r < 2; ++r) {
        const SoftmaxResult own = results[r];
        AL_UNROLL
        for (int i = 0; i < kColumns / 4 / kAtOnce; ++i) {
          results[r] = fold_segment<X>(p_, done, row + 8 * r, state, rows[r][i], own);
          sync_wave();
        }
      }
    }

    AL_DEVICE Packed<X, 8> as_if_folded(const Packed<X, 8>& run) const {
      if constexpr (kIsInvariant)
        return without_negative_zeros(run, p_.schedule.shape.log2_segment);
      return run;
    }

    // Results pass through shared memory, so that 8 lanes store 128 bytes of one row.
    AL_DEVICE void store_results(Results results) {
      const int thread = ptx::opaque(threadIdx.x), lane = thread % kWaveSize,
                first_row = first_row_of(thread);
      if constexpr (kIsInvariant) {
        if (!ballot(first_row < tile(1).rows)) return;
        if (ballot(must_fold(p_, item(1)) && !is_its_own_fold(p_, item(1)))) {
          fold(results);
          if (ballot(item(1).is_continued)) return;
        }
      }
      const CtaTile done = tile(1);
      const int my_row = first_row + lane % Layout::kRows;
      const RowOutput place = done.output(p_, my_row);
      const bool exists = my_row < done.rows;
      const Floats<2> lse{results[0].lse, results[1].lse};
      Floats<2> factors{results[0].factor, results[1].factor};
      if (ballot(place.lse || place.sink)) {
        const Floats<2> pair = shuffle(lse, lane % 8 * 4);
        const float my_lse = lane & 8 ? pair[1] : pair[0];
        if (exists && place.lse && lane < Layout::kRows && first_column() == 0)
          *place.lse = my_lse == -kInfinity && done.partial < 0 ? p_.output.empty_lse : my_lse;
        const float share = exists ? share_beside_sink(place.sink, 0, my_lse) : 0;
        factors = factors * Floats<2>{shuffle(share, lane / 4), shuffle(share, lane / 4 + 8)};
      }
      output_ = {output_[0] * factors[0], output_[1] * factors[1]};
      const char* const staged = shared_.staging[thread / kWaveSize].bytes;
      const int chunk = lane % 8, rows_left = done.rows - first_row - lane / 8;
      const int mine = first_column() + (chunk - Shared::skew(p_.v, p_.values, done.kv_head())) * 8;
      const int columns_left = p_.output.width - mine;
      const bool is_fp8 = Format::has_fp8_output(p_, done);
      Array<char*, 4> to;
      AL_UNROLL
      for (int i = 0; i < 4; ++i) {
        to[i] =
            shuffle(static_cast<char*>(place.values), i * 4 + lane / 8) + mine * (is_fp8 ? 1 : 2);
      }
      const auto store_all = [&](auto store_run) {
        AL_UNROLL
        for (int column = 0; column < kColumns; column += SmemTileSw128::kColumns) {
          AL_UNROLL
          for (int step = 0; step < 4 && column + step * 16 < kColumns; ++step) {
            ptx::stmatrix(ptx::shared_address(staged) +
                              SmemTileSw128::offset(lane % 16, step * 2 + lane / 16),
                          to_operand<X>(output_, column / 16 + step));
          }
          sync_wave();
          constexpr int kAtOnce = kPieceColumns < kColumns ? 1 : 4;  // as registers allow
          AL_UNROLL
          for (int first = 0; first < 4; first += kAtOnce) {
            Array<Packed<X, 8>, kAtOnce> runs;
            AL_UNROLL
            for (int i = 0; i < kAtOnce; ++i) {
              const int row = (first + i) * 4 + lane / 8;
              runs[i] =
                  load<8>(reinterpret_cast<const X*>(staged + SmemTileSw128::offset(row, chunk)));
            }
            sync_wave();
            AL_UNROLL
            for (int i = 0; i < kAtOnce; ++i) {
              if ((first + i) * 4 < rows_left && column < columns_left && column + mine >= 0)
                store_run(to[first + i], column, as_if_folded(runs[i]));
            }
          }
        }
      };
      if (!Shared::kHasFp8 || !uniform(is_fp8)) {
        return store_all([](char* row, int column, const Packed<X, 8>& run) {
          store(reinterpret_cast<X*>(row) + column, run);
        });
      }
      const DType format = Policy::kFeatures & kE5M2Rows ? p_.output.out.dtype : kNativeE4M3;
      store_all([&](char* row, int column, const Packed<X, 8>& run) {
        store(reinterpret_cast<fp8*>(row) + column, quantize_output(p_.output, widen(run), format));
      });
    }

    const Params& p_;
    Shared& shared_;
    const int index_;
    uint32_t items_ = 0, query_stage_;
    uint32_t flags_ = KeyTile::kIsLast;  // of the latest KeyTile
    bool has_output_ = false;            // else the next product overwrites `output_`
    bool holds_values_ = false;
    Floats<2> scale_log2_{1, 1};  // the second is only for converted queries
    PipelineState<Shared::kKeyStages> keys_{Shared::kKeyStages - 1, 1};  // just before the first
    PipelineState<Shared::kValueStages> values_{Shared::kValueStages - 1, 1};
    Array<Softmax, 2> softmax_;
    Array<Array<uint32_t, 4>, kValueSteps> probs_{};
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
      if constexpr (Shared::kHasFp8) Sm90PrefillConverter<Policy, Shared>(p, shared).run();
    } else {
      ptx::claim_registers<kConsumerRegisters>();
      Consumer(p, shared, role).run();
    }
  }
};

template <class Policy>
using Sm90Prefill = Sm90PrefillOfWidth<Policy, AL_KEY_DIM, AL_VALUE_DIM>;

// Heads of 72 to 96, which vision towers have, get widths of their own within the module for 128.
template <class Policy>
struct Sm90PrefillOrNarrower {
  static void launch(const AttentionParams& p, const Stream& stream) {
    if constexpr (AL_KEY_DIM == 128) {
      const int width = std::max(p.key_dim, p.output.width);
      if (width <= 80) return Sm90PrefillOfWidth<Policy, 80, 80>::launch(p, stream);
      if (width <= 96) return Sm90PrefillOfWidth<Policy, 96, 96>::launch(p, stream);
    }
    Sm90Prefill<Policy>::launch(p, stream);
  }
};

}  // namespace aiter_like
