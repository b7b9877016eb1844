// What each of SplitKvWarps' warps runs on its own keys, for up to 16 rows.
#pragma once

#include "attention/decode_mma_nvfp4.h"
#include "attention/decode_mma_row_scales.h"
#include "kernels/attention/gqa/portable.h"

namespace aiter_like {

template <class Policy, class X = typename Policy::Element>
auto decode_mma() {
  constexpr Features kHas = Policy::kFeatures;
  if constexpr (kHas & kNvfp4Rows) {
    return DecodeMmaNvfp4<X, AL_KEY_DIM, AL_VALUE_DIM>{};
  } else if constexpr (kHas & kRowScales) {
    return DecodeMmaRowScales<X, AL_KEY_DIM, AL_VALUE_DIM>{};
  } else if constexpr (Policy::Format::kHasFp8) {
    using ToFp16 = std::conditional_t<bool(kHas & kE5M2Rows), E5M2ToFp16, E4M3ToFp16>;
    return DecodeMmaFp8<X, AL_KEY_DIM, AL_VALUE_DIM, ToFp16>{};
  } else {
    return DecodeMma16Bit<X, AL_KEY_DIM, AL_VALUE_DIM>{};
  }
}

// The warp copies 32 keys and their values at a time with cp.async. It asks for the next keys as
// soon as it has the scores, and for the next values as soon as it has used these. Bound by memory,
// but what runs before the first byte and after the last is exposed, so there is little of it.
// It has a second stage if that fits in kSharedBytes.
template <class Policy, int kSharedBytes>
class DecodeWarp {
 public:
  AL_USE_POLICY(Policy);
  using Matrix = decltype(decode_mma<Policy>());
  static constexpr bool kIsNvfp4 = Policy::kFeatures & kNvfp4Rows;

  struct Stage {
    typename Matrix::Keys keys;
    typename Matrix::Values values;
  };

  // Beside the widest values, queries do not fit in registers.
  static constexpr bool kStoresQueries = AL_VALUE_DIM > 128 || kIsNvfp4;
  using StoredQueries =
      QueryStep[kStoresQueries ? Matrix::kSteps : 1][kStoresQueries ? kWaveSize : 1];
  static constexpr int kKeys = Matrix::kKeys,
                       kStages = 2 * sizeof(Stage) + sizeof(StoredQueries) <= kSharedBytes ? 2 : 1;

  struct Shared {
    Stage stages[kStages];
    alignas(16) StoredQueries queries;
  };

  static AL_DEVICE void prepare(const Params&, Shared&) {}

  // Starts the first copies.
  AL_DEVICE DecodeWarp(const Params& p, Shared& shared, const CtaTile& tile)
      : p_(p),
        shared_(shared),
        tile_(tile),
        source_(p, tile, tile.keys),
        ahead_(tile.key_begin),
        listed_key_(Mask::run(p, tile, ahead_).first) {
    look_up();
    AL_UNROLL
    for (int i = 0; i < kStages; ++i) {
      const RowIndex place = take_place();
      refill(shared.stages[i].keys, p.k, p.k_scales, p.key_dim, place);
      if (i == 0) load_queries();
      refill(shared.stages[i].values, p.v, p.v_scales, p.output.width, place);
    }
  }

  AL_DEVICE const auto& attend(float scale) {
    mma_.prepare_queries(Format::has_fp8_queries(p_));
    AL_UNROLL
    for (int step = 0; kStoresQueries && step < Matrix::kSteps; ++step)
      ptx::store_shared(stored_query(step), mma_.queries[step]);
    const auto query = [&](int step) {
      return kStoresQueries ? ptx::load_shared(stored_query(step)) : mma_.queries[step];
    };
    AL_NO_UNROLL
    for (int at = tile_.key_begin, turn = 0; at < tile_.key_end; at += kKeys, ++turn) {
      Stage& stage = shared_.stages[turn & (kStages - 1)];
      const KeyTile now = pending_[0];
      const int first = Mask::kIsCustom ? now.first_key : at;
      await_oldest();
      auto scores = mma_.scores(stage.keys, query);
      const RowIndex place = take_place();
      refill(stage.keys, p_.k, p_.k_scales, p_.key_dim, place);

      Array<uint32_t, Matrix::kLaneRows> visible;
      AL_UNROLL
      for (int r = 0; r < Matrix::kLaneRows; ++r) {
        visible[r] = now.valid & ranges_[r].bits_from(first);
        if (Mask::kIsCustom)
          visible[r] &= now.listed[r] & Mask::tree_bits(p_, tile_, Matrix::row(r), first);
      }
      if (ScoreMod::is_active(p_)) {
        AL_UNROLL
        for (int r = 0; r < Matrix::kLaneRows; ++r)
          ScoreMod::template apply<Matrix>(p_, tile_, Matrix::row(r), first, scale, scores[r]);
      }
      const auto probs = accumulator_.softmax_step(scores, visible, scale);
      await_oldest();
      mma_.add(accumulator_.output[0], probs, stage.values);
      refill(stage.values, p_.v, p_.v_scales, p_.output.width, place);
    }
    if constexpr (Policy::kFeatures & kRowScales) mma_.finish(accumulator_.output[0]);
    return accumulator_;
  }

 private:
  // Keys that are on their way. Each word has a bit for each.
  struct KeyTile {
    int first_key;
    uint32_t valid;
    Array<uint32_t, Matrix::kLaneRows> listed;
  };

  AL_DEVICE uint32_t stored_query(int step) const {
    return ptx::shared_address(&shared_.queries[step][lane_id()]);
  }

  AL_DEVICE void load_queries() {
    AL_UNROLL
    for (int r = 0; r < Matrix::kLaneRows; ++r) {
      const char* const query = tile_.query_address(p_, Matrix::row(r));
      if (query) mma_.load_query(r, query, p_.key_dim, Format::has_fp8_queries(p_));
      ranges_[r] = Mask::range(p_, tile_, Matrix::row(r));
    }
  }

  AL_DEVICE int key_ahead() const { return Mask::kIsCustom ? key_ahead_ : ahead_; }

  // A mask's list is read a tile before the page table.
  AL_DEVICE void look_up() {
    key_ahead_ = listed_key_, listed_key_ = Mask::run(p_, tile_, ahead_ + kKeys).first;
    entry_ = ahead_ < tile_.key_end ? source_.look_up(p_, key_ahead() + lane_id()) : PendingIndex{};
  }

  // Of this lane's key in the next tile. The tile after is looked up ahead of the copies, since
  // behind them its entry would arrive only after they do.
  AL_DEVICE RowIndex take_place() {
    const RowIndex place = Keys::place(p_, key_ahead() + lane_id(), entry_);
    pending_[0] = pending_[kStages - 1];
    KeyTile& next = pending_[kStages - 1] = {key_ahead(), ballot(bool(place)), {~0u, ~0u}};
    if constexpr (Mask::kIsCustom) {
      AL_UNROLL
      for (int r = 0; r < Matrix::kLaneRows && Mask::has_list(p_) && next.valid; ++r)
        next.listed[r] =
            Mask::word(p_, Mask::words(p_, tile_, Matrix::row(r)), ahead_, next.first_key);
    }
    ahead_ += kKeys;
    look_up();
    return place;
  }

  template <class Rows>
  AL_DEVICE void refill(Rows& rows, const Strided<3>& cache, const Strided<3>& scales, int width,
                        RowIndex place) {
    sync_wave();
    if (ahead_ - kKeys < tile_.key_end) {
      if constexpr (Policy::kFeatures & kAnyGroupScales) {
        rows.start_filling(place.in(cache, tile_.kv_head()), place.in(scales, tile_.kv_head()),
                           width);
      } else {
        rows.start_filling(place.in(cache, tile_.kv_head()), width / (Format::kHasFp8 ? 16 : 8));
      }
    }
    ptx::commit_copies();
  }

  static AL_DEVICE void await_oldest() {
    ptx::wait_for_copies<2 * kStages - 1>();
    sync_wave();
  }

  const Params& p_;
  Shared& shared_;
  const CtaTile& tile_;
  const Keys source_;
  int ahead_;                   // the first point of the tile's range that has not been asked for
  int listed_key_, key_ahead_;  // what stands a tile after that, and there
  PendingIndex entry_;
  Array<KeyTile, kStages> pending_{};  // oldest first
  Array<typename Mask::Range, Matrix::kLaneRows> ranges_;
  Matrix mma_;
  WaveAccumulator<Matrix, 1> accumulator_;
};

// The portable kernel in DecodeWarp's place, for the options that only it has.
template <class Policy>
struct PortableWarp {
  AL_USE_POLICY(Policy);
  using Kernel = PortableGqa<Policy, 1>;
  using Matrix = typename Kernel::Matrix;
  using Shared = typename Kernel::Shared;

  const Params& p;
  Shared& shared;

  static AL_DEVICE void prepare(const Params& p, Shared& shared) {
    if (Format::needs_rope(p)) shared.rotator.template prepare<typename Kernel::Threads>(p.rope);
  }

  AL_DEVICE PortableWarp(const Params& p, Shared& shared, const CtaTile& tile)
      : p(p), shared(shared) {
    if (lane_id() == 0) shared.tile = tile;
    sync_wave();
  }

  AL_DEVICE auto attend(float) const { return Kernel::process(p, shared, shared.tile).accumulator; }
};

}  // namespace aiter_like
