// How a warp brings 16 rows from anywhere into a stage. A row that does not exist becomes zeros.
//
// The warp is alone on its scheduler in this, so what counts is the number of instructions, and
// above all of branches.
#pragma once

#include "mla/sm90/stage.h"

namespace aiter_like {

constexpr int kGatherRows = 16;

AL_DEVICE int first_gathered_row() { return wave_id() % 4 * kGatherRows; }

// Read in place of a row that does not exist, which saves a branch.
alignas(16) static __device__ const char kNoRow[kMLAMaxLatent] = {};

// Where the fields of row lane % 16 start.
struct RowAddresses {
  const char *latent, *rope, *scales;

  static AL_DEVICE RowAddresses of(const RowSource& source, RowIndex place) {
    const auto in = [&](const auto& tensor) {
      const int64_t* const stride = tensor.byte_stride;
      const int64_t offset = uint32_t(place.outer) * stride[0] + uint32_t(place.inner) * stride[1];
      return (place ? tensor.data : kNoRow) + (place ? offset : 0);
    };
    return {in(source.latent.data), in(source.rope.data), in(source.latent.scales)};
  }

  AL_DEVICE bool exists() const { return latent != kNoRow; }

  // Draws a quantised row into L2. Each of its two lanes asks for every other line.
  AL_DEVICE void prefetch_quantized(const RowSource& source) const {
    const bool is_second = lane_id() >= kGatherRows;
    ptx::prefetch_to_l2(latent + is_second * 128);
    if (!source.latent.is_fp4()) ptx::prefetch_to_l2(latent + is_second * 128 + 256);
    ptx::prefetch_to_l2(is_second ? scales : latent + source.latent.row_bytes - 1);
    if (source.rope.width) ptx::prefetch_to_l2(rope + is_second * (source.rope.row_bytes - 1));
  }
};

// A lane's part in copying one field, with 8 lanes on a row.
class FieldCopy {
 public:
  // This lane's 16 bytes are `skipped` into a row. They are zeros unless `is_inside`.
  AL_DEVICE FieldCopy(const char* row, int skipped, bool is_inside) {
    AL_UNROLL
    for (int i = 0; i < kPasses; ++i) {
      const char* const theirs = shuffle(row, i * kAtOnce + lane_id() / 8);
      exists_[i] = theirs != kNoRow && is_inside;
      from_[i] = theirs + skipped;
    }
  }

  static AL_DEVICE FieldCopy of_latent(const RowAddresses& row) {
    return {row.latent, lane_id() % 8 * 16, true};
  }

  // 16 values of an fp8 rope part go to the first half of the 32 bytes that they will fill.
  static AL_DEVICE FieldCopy of_rope(const RowField& field, const RowAddresses& row) {
    const int chunk = lane_id() % 8, has_fp8 = is_fp8(field.data.dtype);
    return {row.rope, (chunk >> has_fp8) * 16, chunk * 8 < field.width && !(chunk & has_fp8)};
  }

  AL_DEVICE void start_latent(const RowSource& source, MLAStage& stage) const {
    AL_UNROLL
    for (int subtile = 0; subtile < MLAStage::kLastSubtile; ++subtile) {
      if (subtile > 0 && subtile * SmemTileSw128::kColumns >= source.latent.width) break;
      start(stage.address(), subtile);
    }
  }

  AL_DEVICE void start_rope(const RowSource& source, MLAStage& stage) const {
    if (source.rope.width)
      start(stage.address(uint32_t(source.latent.width) / SmemTileSw128::kColumns), 0);
  }

 private:
  static constexpr int kAtOnce = kWaveSize / 8, kPasses = kGatherRows / kAtOnce;

  AL_DEVICE void start(uint32_t to, int subtile) const {
    to += SmemTileSw128::offset(first_gathered_row() + lane_id() / 8, lane_id() % 8);
    AL_UNROLL
    for (int i = 0; i < kPasses; ++i) {  // rows that are 4 apart differ in one bit of the swizzle
      ptx::copy_16_async((to ^ i % 2 * 64) + i * kAtOnce * SmemTileSw128::kRowBytes +
                             subtile * SmemTileSw128::kBytes,
                         from_[i] + subtile * SmemTileSw128::kRowBytes, exists_[i]);
    }
  }

  Array<const char*, kPasses> from_;
  Array<bool, kPasses> exists_;
};

// Four lanes share a quantised row, and each has 16 values of every subtile. Eight neighbouring
// lanes are thus on two rows, whose stores the swizzle spreads over all banks.
struct QuantizedLanes {
  static constexpr int kPasses = 2;

  static AL_DEVICE int row(int pass) { return pass * 8 + lane_id() / 4; }
  static AL_DEVICE int part() { return lane_id() % 4; }

  // Of the `i`-th 8 values.
  static AL_DEVICE uint32_t offset(int pass, int i) {
    return SmemTileSw128::offset(first_gathered_row() + row(0), 2 * part() + i) +
           pass * 8 * SmemTileSw128::kRowBytes;
  }

  template <class X>
  static AL_DEVICE void store_values(SmemTileSw128& subtile, int pass, const Packed<fp8, 16>& bytes,
                                     DType dtype, float scale) {
    AL_UNROLL
    for (int i = 0; i < 2; ++i) {
      store(reinterpret_cast<X*>(subtile.bytes + offset(pass, i)),
            dequantize<X>(bytes.word[2 * i], bytes.word[2 * i + 1], dtype, scale));
    }
  }

  template <class X>
  static AL_DEVICE void store_fp4(SmemTileSw128& subtile, int pass, Packed<fp8, 8> codes,
                                  float scale) {
    AL_UNROLL
    for (int i = 0; i < 2; ++i)
      store(reinterpret_cast<X*>(subtile.bytes + offset(pass, i)),
            scaled_e2m1<X>(codes.word[i], scale));
  }

  // A shuffle has hidden from the compiler which memory this is.
  template <class T>
  static AL_DEVICE T load_global(const void* address) {
    return *static_cast<const T*>(ptx::in_global_memory(address));
  }
};

template <class X>
AL_DEVICE void dequantize_copied_rope(const RowSource& source, DType dtype, MLAStage& stage) {
  const float scale = scale_value(source.rope, bit_cast<uint32_t>(single_scale(source.rope)));
  SmemTileSw128& subtile = stage.subtiles[source.latent.width / SmemTileSw128::kColumns];
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  sync_wave();
  AL_NO_UNROLL
  for (int pass = 0; pass < QuantizedLanes::kPasses; ++pass) {
    const auto bytes =
        load<16>(reinterpret_cast<fp8*>(subtile.bytes + QuantizedLanes::offset(pass, 0)));
    QuantizedLanes::store_values<X>(subtile, pass, bytes, dtype, scale);
  }
}

// For quantised latent parts of any format, width and group size. It waits for each two subtiles in
// turn.
template <class X>
AL_DEVICE void dequantize_any_latent(const RowField& field, const RowAddresses& rows,
                                     MLAStage& stage) {
  AL_NO_UNROLL
  for (int pass = 0; pass < QuantizedLanes::kPasses; ++pass) {
    const RowAddresses mine = shuffle(rows, QuantizedLanes::row(pass));
    AL_NO_UNROLL
    for (int first = 0; first * SmemTileSw128::kColumns < field.width; first += 2) {
      Array<Packed<fp8, 16>, 2> bytes{};
      Array<uint32_t, 2> scale_bits{};
      AL_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int column =
            (first + i) * SmemTileSw128::kColumns + QuantizedLanes::part() * kFp8PerLoad;
        if (!mine.exists() || column >= field.width) continue;
        const int at = column >> field.is_fp4() & -16;  // two lanes share 16 bytes of fp4
        bytes[i] = load<16>(reinterpret_cast<const fp8*>(mine.latent) + at);
        scale_bits[i] = load_scale_bits(field, mine.scales, column);
      }
      AL_UNROLL
      for (int i = 0; i < 2; ++i) {
        if ((first + i) * SmemTileSw128::kColumns >= field.width) break;
        SmemTileSw128& to = stage.subtiles[first + i];
        if (field.is_fp4()) {
          const auto [low, high] = bit_cast<Array<Packed<fp8, 8>, 2>>(bytes[i]).item;
          QuantizedLanes::store_fp4<X>(to, pass, lane_id() % 2 ? high : low,
                                       group_scale(field.scales.dtype, scale_bits[i]));
        } else {
          QuantizedLanes::store_values<X>(to, pass, bytes[i], field.data.dtype,
                                          scale_value(field, scale_bits[i]));
        }
      }
    }
  }
}

// One pass's fp8 latent parts, waiting in registers. It suits the usual ones: the GPU's own
// format, 448 or 512 wide, with one scale for a subtile, or two that are adjacent bytes.
template <class Policy, int kPass>
class HeldFp8 : QuantizedLanes {
 public:
  using X = typename Policy::Element;
  static constexpr int kSubtiles = MLAStage::kLastSubtile;

  static AL_DEVICE bool suits(const RowField& field) {
    return field.data.dtype == kNativeE4M3 && field.scale_skip == 0 &&
           field.width >= (kSubtiles - 1) * SmemTileSw128::kColumns &&
           (field.has_packed_scales() || field.group_size.divisor % SmemTileSw128::kColumns == 0) &&
           uint64_t(field.scales.byte_stride[2]) <= sizeof kNoRow / kSubtiles;
  }

  // From a row's first scale to those of subtiles 2 part() and the next, or to the word with both.
  static AL_DEVICE Array<uint32_t, 2> scale_offsets(const RowField& field) {
    const auto of = [&](int subtile) {
      return uint32_t(scale_offset(field, min(subtile * SmemTileSw128::kColumns, field.width - 1)));
    };
    return {of(2 * part()), of(2 * part() + !field.has_packed_scales())};
  }

  AL_DEVICE void fetch(const RowField& field, const RowAddresses& rows,
                       Array<uint32_t, 2> offsets) {
    const char* const scales = shuffle(rows.scales, row(kPass));
    const auto* const bytes =
        reinterpret_cast<const fp8*>(shuffle(rows.latent, row(kPass))) + part() * kFp8PerLoad;
    // `||` would branch.
    const bool is_word = (field.scales.dtype == DType::kF32) | field.has_packed_scales();
    // Into registers of their own, or the load that is skipped would wait for the other.
    AL_UNROLL
    for (int i = 0; i < 2; ++i) {
      scale_words_[i] = is_word ? load_global<uint32_t>(scales + offsets[i]) : 0;
      scale_bytes_[i] = is_word ? 0 : load_global<uint8_t>(scales + offsets[i]);
    }
    AL_UNROLL
    for (int i = 0; i < kSubtiles; ++i) {
      if (has_subtile(field, i))
        fp8_[i] = load_global<Packed<fp8, 16>>(bytes + i * SmemTileSw128::kColumns);
    }
  }

  // The first use of what was fetched. Its shuffles go together, since each is slow beside wgmma.
  AL_DEVICE void settle(const RowField& field) {
    // A zero that ptxas cannot know any sooner, or it would wait for the loads too early.
    sync_wave();
    const uint32_t zero = ballot(field.width < 0);
    for (int i = 0; i < 2; ++i) scale_words_[i] += zero, scale_bytes_[i] += zero;
    scale_words_ = {held_scale(field, 0), held_scale(field, 1)};
    AL_UNROLL
    for (int i = 0; i < kSubtiles && kHoldsScales; ++i) scales_[i] = shared_scale(i);
  }

  // Stores subtiles from `begin` up to `end`.
  AL_DEVICE void commit(const RowField& field, MLAStage& stage, int begin = 0,
                        int end = kSubtiles) const {
    const uint32_t my_half = !field.has_packed_scales() ? 0x3210 : part() < 2 ? 0x1044 : 0x3244;
    AL_UNROLL
    for (int i = 0; i < kSubtiles; ++i) {
      if (i < begin || i >= end || !has_subtile(field, i)) continue;
      store_values<X>(
          stage.subtiles[i], kPass, fp8_[i], kNativeE4M3,
          bit_cast<float>(ptx::permute(kHoldsScales ? scales_[i] : shared_scale(i), 0, my_half)));
    }
  }

 private:
  static constexpr bool kHoldsScales = !MlaTiles<Policy>::kHasSegments;  // as registers allow

  AL_DEVICE uint32_t shared_scale(int subtile) const {
    return shuffle(scale_words_[subtile % 2], lane_id() / 4 * 4 + subtile / 2);
  }

  static AL_DEVICE bool has_subtile(const RowField& field, int i) {
    return i < kSubtiles - 1 || field.width == kMLAMaxLatent;
  }

  // As fp32, or if they are packed, a subtile's two as bf16.
  AL_DEVICE uint32_t held_scale(const RowField& field, int i) const {
    const uint32_t pair = ptx::permute(scale_words_[i], 0, i ? 0x4342 : 0x4140);
    const uint32_t powers = pair << 7 | ((pair + 0x10001) >> 8 & 0x10001) |  // 255 is NaN
                            ((0x1000100 - pair) >> 2 & 0x400040);            // and 0 subnormal
    const float one = scale_value(field, scale_words_[i] | scale_bytes_[i]);
    return field.has_packed_scales() ? powers : bit_cast<uint32_t>(one);
  }

  Array<Packed<fp8, 16>, kSubtiles> fp8_;
  Array<uint32_t, 2> scale_words_, scale_bytes_;
  Array<uint32_t, kSubtiles> scales_;  // once settled
};

// The same for fp4 rows of 512, whose scales lie close together.
template <class Policy, int kPass>
class HeldFp4 : QuantizedLanes {
 public:
  using X = typename Policy::Element;
  static constexpr int kSubtiles = MLAStage::kLastSubtile;

  static AL_DEVICE bool suits(const RowField& field) {
    return field.is_fp4() && field.width == kMLAMaxLatent &&
           (field.has_packed_scales() || field.group_size.divisor == kFp8PerLoad) &&
           uint64_t(field.scales.byte_stride[2]) <= 8 && uint32_t(field.scale_skip + 32) <= 32;
  }

  // From a row's first scale to this lane's first, and from there to its next.
  static AL_DEVICE Array<int, 2> scale_offsets(const RowField& field) {
    return {int(scale_offset(field, part() * kFp8PerLoad)),
            int(scale_offset(field, SmemTileSw128::kColumns))};
  }

  AL_DEVICE void fetch(const RowField&, const RowAddresses& rows, Array<int, 2> offsets) {
    const char* const scales = shuffle(rows.scales, row(kPass)) + offsets[0];
    const auto* const runs = reinterpret_cast<const Run*>(shuffle(rows.latent, row(kPass)));
    AL_UNROLL
    for (int i = 0; i < kSubtiles; ++i) {
      scale_bytes_[i] = load_global<uint8_t>(scales + i * offsets[1]);
      runs_[i] = load_global<Run>(runs + part() + 4 * i);
    }
  }

  AL_DEVICE void settle(const RowField&) {}  // a lane has its own scales

  AL_DEVICE void commit(const RowField& field, MLAStage& stage, int begin = 0,
                        int end = kSubtiles) const {
    AL_UNROLL
    for (int i = 0; i < kSubtiles; ++i) {
      if (i < begin || i >= end) continue;
      const float power = E8M0{scale_bytes_[i]}.value();
      const float number = unpack_native_e4m3(scale_bytes_[i])[0];
      store_fp4<X>(stage.subtiles[i], kPass, runs_[i],
                   field.scales.dtype == DType::kE4M3 ? number : power);
    }
  }

 private:
  using Run = Packed<fp8, kFp8PerLoad / 2>;

  Array<Run, kSubtiles> runs_;
  Array<uint32_t, kSubtiles> scale_bytes_;
};

}  // namespace aiter_like
