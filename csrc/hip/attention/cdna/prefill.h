// Prefill on the 32 x 32 MFMA, for tiles of 256 query rows. Bound by the matrix cores.
//
// Eight waves own 32 rows each, and a SIMD has a pair of them. A turn has two phases with barriers
// between. In one a wave only multiplies: a tile's P V, then the next tile's Q K. In the other it
// does the softmax of those scores, and copies. The last four waves run a phase behind the first
// four, so one of each pair has the matrix core while the other has the vector unit.
//
// fp8 queries take fp8 keys as they are, and only the values are widened.
//
// Most tiles need no mask, and use SpeculativeSoftmax. Batch invariance rules that out, since
// whether a row's bet fails depends on its neighbours.
#pragma once

#include "attention/cdna/producer.h"
#include "kernels/attention/common/segments.h"
#include "kernels/attention/common/tile_scheduler.h"

namespace aiter_like {

constexpr int kPingPongRows = 8 * Mfma32x32::kSide;

// Key and Value are the element types of Q K and of P V.
template <class Policy, class Key, class Value>
struct CdnaPrefillPingPong {
  AL_USE_POLICY(Policy);
  using Producer = CdnaProducer<Policy, Key, Value>;
  using Stage = typename Producer::Stage;
  using Operand = Packed<Value, 8>;  // or as many bytes of keys
  using Sums = Floats<Mfma32x32::kLaneValues>;
  using Softmax = OnlineSoftmax<Mfma32x32>;

  static constexpr int kThreads = 2 * Producer::kHalfThreads;
  static constexpr int kKeyDim = AL_KEY_DIM, kValueDim = AL_VALUE_DIM;
  static constexpr int kKeys = Producer::kKeys, kGroups = Producer::kGroups,
                       kOutputs = Producer::kValueTiles;
  static constexpr int kLaneKeys = kGroups * Mfma32x32::kLaneValues;
  static constexpr int kKeyTerms = KeyTiles<Key, kKeyDim>::kTerms;
  static constexpr int kKeySteps = kKeyDim / kKeyTerms / 2, kValueSteps = kKeys / 16;
  static constexpr int kJoined = kJoinedSteps<Key>;

  // A turn's products, each with one operand from LDS: those of P V, then those of Q K.
  static constexpr int kValueProducts = kValueSteps * kOutputs;
  static constexpr int kProducts = kValueProducts + kKeySteps * kGroups;
  static constexpr int kReadAhead = 2 + 2 * kJoined;  // products; at least 128 cycles. Not measured

  // Of the j-th product of Q K.
  static constexpr int key_group(int j) { return j / kJoined % kGroups; }
  static constexpr int key_step(int j) { return j / kJoined / kGroups * kJoined + j % kJoined; }

  using Scores = Floats<kLaneKeys>;
  using TileKeys = typename Producer::TileKeys;

  static constexpr bool kMayBeInvariant = Policy::kFeatures & kInvariant;

  struct Shared : Producer::Shared {
    int next_item;
  };

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<CdnaPrefillPingPong>({p.schedule.shape.blocks()}, p, stream);
  }

  // The compiler moves no instruction across this.
  static AL_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

  static AL_DEVICE void end_phase() {
    keep_order();
    sync_block();
    keep_order();
  }

  class Wave {
   public:
    AL_DEVICE Wave(const Params& p, const Shared& shared, const CtaTile& item)
        : p_(p), shared_(shared), item_(item) {
      const char* const query = item.query_address(p, my_row(item.key_begin));
      AL_UNROLL
      for (int step = 0; step < kKeySteps; ++step) {
        const int column = (2 * step + Mfma32x32::half() + zero()) * kKeyTerms;
        const bool exists = !Format::kIsNarrow || column < p.key_dim;
        queries_[step] = load<kKeyTerms>(reinterpret_cast<const Key*>(query) + column * exists);
        if (!exists) queries_[step] = {};
      }
      unmasked_ = Mask::common_range(p, item, first_row_, clamped_row(Mfma32x32::kSide - 1));
    }

    AL_DEVICE bool has_rows() const { return first_row_ < item_.rows; }

    AL_DEVICE void read_ahead(int tile) {
      AL_UNROLL
      for (int i = 0; i < kReadAhead; ++i) ahead_[i] = read(tile, i);
    }

    // Some of the products of a tile's P V and of the next tile's Q K, after `read_ahead`.
    template <int kEnd>
    AL_DEVICE Scores run_products(int tile) {
      Array<Sums, kGroups> scores{};
      __builtin_amdgcn_s_setprio(1);
      AL_UNROLL
      for (int i = 0; i < kValueProducts; ++i) {
        Sums& sums = output_[i % kOutputs];
        sums = multiply(ahead_[i % kReadAhead], probs_[i / kOutputs], sums);
        replace_operands<kEnd, 1>(tile, i);
      }
      AL_UNROLL
      for (int i = kValueProducts; i < kEnd; i += kJoined) {
        const int j = i - kValueProducts;
        Sums& sums = scores[key_group(j)];
        sums = multiply(joined(ahead_, i % kReadAhead), joined(queries_, key_step(j)), sums);
        replace_operands<kEnd, kJoined>(tile, i);
      }
      __builtin_amdgcn_s_setprio(0);
      return bit_cast<Scores>(scores);
    }

    AL_DEVICE void softmax(int tile, Scores scores, const TileKeys& keys) {
      const int at = item_.key_begin + tile * kKeys;
      bool is_whole = !~uniform(keys.valid[0] & keys.valid[kGroups - 1]);
      if constexpr (Mask::kIsCustom) {
        AL_UNROLL
        for (int g = 0; g < kGroups; ++g) {
          const int run = uniform(keys.runs[g]);
          is_whole &= !(run & 1) && unmasked_.holds_all(run, Mfma32x32::kSide);
          ScoreMod::template apply<Mfma32x32, Mfma32x32::kLaneValues>(
              p_, item_, my_row(run), run & ~1, scale_log2_ * kLn2, scores,
              g * Mfma32x32::kLaneValues);
        }
      } else {
        is_whole &= unmasked_.holds_all(at, kKeys);
        ScoreMod::template apply<Mfma32x32>(p_, item_, my_row(at), at, scale_log2_ * kLn2, scores);
      }
      if (!is_whole) [[unlikely]]
        mask(scores, at, keys);
      if ((kMayBeInvariant && p_.is_invariant) || !speculative_softmax(scores)) [[unlikely]]
        exact_softmax(scores);
    }

    AL_DEVICE void finish() const {
      const int row = first_row_ + Mfma32x32::row() + zero();
      auto values = bit_cast<Floats<kValueDim / 2>>(output_);
      SoftmaxResult result = softmax_.finish(p_.score_scale.of(item_), p_.value_scale.of(item_));
      if (kMayBeInvariant && must_fold(p_, item_)) {
        FoldState state(p_, threadIdx.x, kThreads);
        result = fold_segment<X>(p_, item_, row, state, values, result);
        if (item_.is_continued) return;
      }
      const auto [to, factor] = item_.finish_row(p_, row, result, Mfma32x32::half() == 0);
      const int width = Format::kIsNarrow ? p_.output.width : kValueDim;
      // No item begins below 0. But unless the format seems to depend on the item, clang keeps its
      // constants in registers through the main loop, and the widest heads spill.
      AttentionOutput output = p_.output;
      if (item_.key_begin < 0) output.out.dtype = kNativeE4M3;
      Format::has_fp8_output(p_, item_) ? store_fp8_values<Mfma32x32, Format::kIsNarrow>(
                                              output, to, zero(), width, values, factor)
                                        : store_values<Mfma32x32, Format::kIsNarrow>(
                                              to, kDTypeOf<X>, zero(), width, values, factor);
    }

   private:
    // The tile's last row stands in for those after it.
    AL_DEVICE int clamped_row(int row) const { return min(first_row_ + row, item_.rows - 1); }
    AL_DEVICE int zero() const { return Mask::kIsCustom ? opaque_zero(item_.key_begin) : 0; }

    AL_DEVICE int my_row(int key) const {
      return clamped_row(Mfma32x32::row() + (Mask::kIsCustom ? opaque_zero(key) : 0));
    }

    AL_DEVICE Operand read(int tile, int product) const {
      if (const int j = product - kValueProducts; j >= 0) {
        return bit_cast<Operand>(
            shared_.stages[(tile + 1) & 1].keys[key_group(j)].read(key_step(j)));
      }
      const int step = product / kOutputs;
      return shared_.stages[tile & 1].values[step / 2][product % kOutputs].read(step % 2);
    }

    // Reads ahead into the registers that kCount products have just used.
    template <int kEnd, int kCount>
    AL_DEVICE void replace_operands(int tile, int first) {
      AL_UNROLL
      for (int i = first + kReadAhead; i < first + kReadAhead + kCount; ++i) {
        if (i < kEnd) ahead_[i % kReadAhead] = read(tile, i);
      }
      keep_order();
    }

    static AL_DEVICE auto joined(const auto& steps, int first) {
      return joined_steps<Key>([&](int s) { return steps[first + s]; });
    }

    AL_DEVICE void mask(Scores& scores, int first, const TileKeys& keys) const {
      const auto range = Mask::range(p_, item_, my_row(first));
      AL_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        const int at = first + g * Mfma32x32::kSide,
                  key = Mask::kIsCustom ? uniform(keys.runs[g]) & ~1 : at;
        const uint32_t visible =
            keys.valid[g] & range.bits_from(key) & Mask::bits(p_, item_, my_row(at), at, key);
        apply_mask<Mfma32x32, Mfma32x32::kLaneValues>(scores, visible, g * Mfma32x32::kLaneValues);
      }
    }

    AL_DEVICE void keep_probs(const Scores& probs) {
      const auto steps = bit_cast<Array<Floats<8>, kValueSteps>>(probs);
      AL_UNROLL
      for (int step = 0; step < kValueSteps; ++step)
        probs_[step] = WaveMatrix<Value>::to_probs({steps[step]});
    }

    AL_DEVICE bool speculative_softmax(const Scores& scores) {
      SpeculativeSoftmax<kLaneKeys> row{softmax_.row_max * scale_log2_};
      Scores probs;
      AL_UNROLL
      for (int i = 0; i < kLaneKeys; ++i)
        probs[i] = row.exponentiate(scores[i], scale_log2_, i == 0);
      keep_probs(probs);
      const bool fails = ballot(row.fails());
      softmax_.row_sum += fails ? 0 : row.sum;
      return !fails;
    }

    AL_DEVICE void exact_softmax(Scores& scores) {
      const float factor = softmax_.update(scores, scale_log2_);
      keep_probs(scores);
      AL_UNROLL
      for (int i = 0; i < kOutputs; ++i) output_[i] = output_[i] * factor;
    }

    const Params& p_;
    const Shared& shared_;
    const CtaTile& item_;
    const int first_row_ = uniform(wave_id()) * Mfma32x32::kSide;
    const float scale_log2_ = p_.score_scale.of(item_) * kLog2E;
    typename Mask::Range unmasked_;
    Softmax softmax_;
    Array<Packed<Key, kKeyTerms>, kKeySteps> queries_;
    Array<Operand, kValueSteps> probs_{};
    Array<Operand, kReadAhead> ahead_;
    Array<Sums, kOutputs> output_{};
  };

  // Two stages are enough: a tile is written while the one before it is read.
  static AL_DEVICE void main_loop(int tiles, Producer& producer, Wave& wave) {
    sync_block();
    if (Producer::half() == 1) end_phase();
    AL_NO_UNROLL
    for (int tile = -1; tile <= (wave.has_rows() ? 0 : tiles); ++tile) {
      end_phase();
      producer.advance(tile, producer.addresses(tile + 1));
      end_phase();
    }
    if (wave.has_rows()) {
      wave.read_ahead(-1);
      int tile = 0;
      do {
        const auto addresses = producer.addresses(tile + 2);
        const TileKeys keys = producer.keys(tile);
        const Scores scores = wave.template run_products<kProducts>(tile - 1);
        end_phase();
        producer.advance(tile + 1, addresses);
        wave.softmax(tile, scores, keys);
        wave.read_ahead(tile);
        end_phase();
      } while (++tile < tiles);
      wave.template run_products<kValueProducts>(tiles - 1);
    }
    if (Producer::half() == 0) end_phase();
  }

  static AL_DEVICE void process(const Params& p, Shared& shared, const CtaTile& item) {
    Wave wave(p, shared, item);
    if (item.key_end > item.key_begin) {
      Producer producer(p, shared, item);
      main_loop(ceil_div(item.key_end - item.key_begin, kKeys), producer, wave);
    }
    wave.finish();
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    DynamicTileScheduler scheduler;
    for (int index = blockIdx.x, resume_at = 0; index >= 0;) {
      WorkItem whole = move_words(p.schedule.items[index], uniform);
      if (kMayBeInvariant) whole = segment_at(p, whole, max(whole.key_begin, resume_at));
      const CtaTile item = CtaTile::of(p, whole, 1);
      if (item.rows > 0) process(p, shared, item);
      resume_at = kMayBeInvariant && item.is_continued ? item.key_end : 0;
      if (resume_at) {
        sync_block();
      } else {
        index = scheduler.advance(p, item.next, shared.next_item);
      }
    }
  }
};

}  // namespace aiter_like
