// Moves MLA's rows through registers to shared memory, with kLanes lanes on a row.
// They are dequantised on the way, unless the products take fp8 as it is.
#pragma once

#include <unhoisted.h>

#include "kernels/attention/common/fp8_scores.h"
#include "kernels/attention/common/paged_keys.h"
#include "kernels/attention/mla/scales.h"

namespace aiter_like {

using Fp8Run = Packed<fp8, kFp8PerLoad>;

// Half of the lanes store their second 8 values first, so that 8 lanes cover all banks.
template <class X>
AL_DEVICE void store_converted(X* to, const Fp8Run& values, auto convert) {
  const int first = threadIdx.x / 4 % 2;
  const auto [a, b, c, d] = values.word;
  const Fp8Run ordered{first ? c : a, first ? d : b, first ? a : c, first ? b : d};
  const auto halves = bit_cast<Array<Packed<X, 8>, 2>>(convert(ordered));
  store(to + first * 8, halves[0]);
  store(to + 8 - first * 8, halves[1]);
}

// One field. A lane has a scale for each run of 16 values, and a load of fp4 is two runs. With
// kIsTight, the scales take registers that only 16-bit rows need. clang then waits for every load
// before them.
template <class X, int kLanes, int kMaxWidth, bool kHasGroups, bool kIsTight = false>
class FieldLoader {
  static constexpr int kLoads = ceil_div(kMaxWidth, kLanes * 8), kFp8Loads = ceil_div(kLoads, 2);

 public:
  // One lane's share of a row.
  struct Registers {
    Array<Packed<X, 8>, kLoads + 1> held{};

    AL_DEVICE uint32_t& scale_bits(int i) { return held[kIsTight ? kFp8Loads : kLoads].word[i]; }
  };

  // Works out what is the same for every row.
  AL_DEVICE explicit FieldLoader(const RowField& field) : field_(field) {
    AL_UNROLL
    for (int i = 0; i < kFp8Loads; ++i) {
      const int column = is_fp4_ ? fp4_column(i) : (i * kLanes + lane()) * kFp8PerLoad;
      scale_offsets_[i] = kHasGroups && column < field.width ? scale_offset(field, column) : 0;
    }
  }

  AL_DEVICE void fetch(Registers& to, const char* row, const char* scales) const {
    const X* const mine = reinterpret_cast<const X*>(row) + lane() * 8;
    for_loads([&](int i) { to.held[i] = load<8>(mine + i * kLanes * 8); });
    if (!is_quantized_) return;
    has_byte_scales_ ? fetch_scales<uint8_t>(to, scales) : fetch_scales<uint32_t>(to, scales);
  }

  // In place of `fetch`, for a row that does not exist.
  AL_DEVICE void clear(Registers& to) const {
    to = {};
    AL_UNROLL
    for (int i = 0; i < kFp8Loads; ++i)
      to.scale_bits(i) = !is_quantized_ ? 0 : has_byte_scales_ ? 126 : bit_cast<uint32_t>(1.f);
  }

  // The whole wave calls this.
  AL_DEVICE void commit(Registers& from, X* row) const {
    if (!is_quantized_)
      return for_loads([&](int i) { store(row + (i * kLanes + lane()) * 8, from.held[i]); });
    if constexpr (kHasGroups) {
      if (is_fp4_) return commit_fp4(from, row);
    }
    Floats<kFp8Loads> scales;
    AL_UNROLL
    for (int i = 0; i < kFp8Loads; ++i)
      scales[i] = bit_cast<float>(from.scale_bits(i) & field_.scale_mask);
    if (has_byte_scales_) {
      AL_UNROLL
      for (int i = 0; i < kFp8Loads; ++i) scales[i] = E8M0{from.scale_bits(i)}.value();
    }
    with_dequantizer<X>(scales, field_.data.dtype, [&](auto dequantize) {
      AL_UNROLL
      for (int i = 0; i < kFp8Loads; ++i) {
        if (!has_load(i)) continue;
        store_converted(row + (i * kLanes + lane()) * kFp8PerLoad, bit_cast<Fp8Run>(from.held[i]),
                        [&](const Fp8Run& values) { return dequantize(values, scales[i]); });
      }
    });
  }

 private:
  static AL_DEVICE int lane() { return threadIdx.x % kLanes; }
  AL_DEVICE bool has_load(int i) const { return i * kLanes < loads_left_; }

  static AL_DEVICE int fp4_column(int run) {
    return ((run / 2 * kLanes + unhoisted<uint32_t>(threadIdx.x) % kLanes) * 2 + run % 2) *
           kFp8PerLoad;
  }

  AL_DEVICE void commit_fp4(Registers& from, X* row) const {
    AL_UNROLL
    for (int run = 0; run < kFp8Loads; ++run) {
      if (!has_load(run / 2)) continue;
      const uint32_t* const codes = from.held[run / 2].word + run % 2 * 2;
      store_converted(row + fp4_column(run), {codes[0], 0, codes[1], 0}, [&](const Fp8Run& spread) {
        return dequantize_e2m1<X>(field_, {spread.word[0], spread.word[2]}, from.scale_bits(run));
      });
    }
  }

  // All formats share the first loads. Were they alternatives, clang would wait for the loads, to
  // merge their registers.
  AL_DEVICE void for_loads(auto use) const {
    AL_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (i == kFp8Loads && is_quantized_) break;
      if (has_load(i)) use(i);
    }
  }

  template <class Bits>
  AL_DEVICE void fetch_scales(Registers& to, const char* scales) const {
    AL_UNROLL
    for (int i = 0; i < kFp8Loads; ++i)
      to.scale_bits(i) = *reinterpret_cast<const Bits*>(scales + scale_offsets_[i]);
  }

  const RowField& field_;
  const bool is_quantized_ = field_.is_quantized(), is_fp4_ = kHasGroups && field_.is_fp4();
  const bool has_byte_scales_ = field_.scales.dtype != DType::kF32;
  const int loads_left_ = field_.row_bytes / 16 - lane();
  Array<int64_t, kFp8Loads> scale_offsets_;
};

// Where a row's fields are. They are null if it does not exist.
struct RowPointers {
  const char *latent, *scales, *rope;

  static AL_DEVICE RowPointers of(const RowSource& from, RowIndex row) {
    if (!row) return {};
    return {from.latent.data.at(row.outer, row.inner),
            from.latent.scales.at(row.outer, row.inner, 0),
            from.rope.data.at(row.outer, row.inner)};
  }
};

// A whole row: its latent part, then its rope part, which has one scale for all rows.
template <class X, int kLanes, bool kIsTight = false>
class RowLoader {
  using Latent = FieldLoader<X, kLanes, kMLAMaxLatent, true, kIsTight>;
  using Rope = FieldLoader<X, kLanes, kMLAMaxRope, false, kIsTight>;

 public:
  struct Registers {
    typename Latent::Registers latent;
    typename Rope::Registers rope;
    bool exists = false;
  };

  AL_DEVICE explicit RowLoader(const RowSource& source)
      : source_(source), latent_(source.latent), rope_(source.rope) {}

  AL_DEVICE void fetch(Registers& to, const RowPointers& row, bool exists) const {
    to.exists = exists;
    if (!exists) return;
    latent_.fetch(to.latent, row.latent, row.scales);
    rope_.fetch(to.rope, row.rope, source_.rope.scales.data);
  }

  AL_DEVICE void commit(Registers& from, X* row, uint8_t& exists) const {
    if (!from.exists) latent_.clear(from.latent), rope_.clear(from.rope);
    latent_.commit(from.latent, row);
    rope_.commit(from.rope, row + source_.latent.width);
    if (threadIdx.x % kLanes == 0) exists = from.exists;
  }

 private:
  const RowSource& source_;
  const Latent latent_;
  const Rope rope_;
};

// Rows that stay fp8. The rope part, which has a scale of its own, starts at kMLAMaxLatent, and
// the latent part ends there. Zeros fill the rest of the widest row.
template <int kLanes, bool kIsTight>
class RowLoader<fp8, kLanes, kIsTight> {
  static constexpr int kStride = kLanes * kFp8PerLoad, kLoads = kMLAMaxLatent / kStride;

 public:
  struct Registers {
    Array<Fp8Run, kLoads> latent{};
    Fp8Run rope{};
    bool exists = false;
  };

  AL_DEVICE explicit RowLoader(const RowSource& source)
      : first_(column() + source.latent.width - kMLAMaxLatent),
        has_rope_(column() < source.rope.width) {}

  AL_DEVICE void fetch(Registers& to, const RowPointers& row, bool exists) const {
    const auto run = [](const char* field, int at) {
      return load<kFp8PerLoad>(reinterpret_cast<const fp8*>(field) + at);
    };
    to.exists = exists;
    if (!exists) return;
    AL_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (first_ + i * kStride >= 0) to.latent[i] = run(row.latent + first_, i * kStride);
    }
    if (has_rope_) to.rope = run(row.rope, column());
  }

  AL_DEVICE void commit(Registers& from, fp8* row, uint8_t& exists) const {
    if (!from.exists) from = {};
    AL_UNROLL
    for (int i = 0; i < kLoads; ++i) store(row + column() + i * kStride, from.latent[i]);
    if (column() < kMLAMaxRope) store(row + kMLAMaxLatent + column(), from.rope);
    if (column() == 0) exists = from.exists;
  }

  // After `commit`, for a second copy of the row.
  AL_DEVICE void commit_widened(const Registers& from, fp16* row, bool has_rope_values) const {
    AL_UNROLL
    for (int i = 0; i < kLoads; ++i)
      store_converted(row + column() + i * kStride, from.latent[i], e4m3_run_to_fp16<kFp8PerLoad>);
    if (has_rope_values && has_rope_)
      store_converted(row + kMLAMaxLatent + column(), from.rope, e4m3_run_to_fp16<kFp8PerLoad>);
  }

 private:
  static AL_DEVICE int column() { return threadIdx.x % kLanes * kFp8PerLoad; }

  const int first_;  // of the latent part, in this lane's first load
  const bool has_rope_;
};

}  // namespace aiter_like
