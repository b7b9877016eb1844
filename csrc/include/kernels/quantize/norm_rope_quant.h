// DeepSeek-V4's queries and keys: a norm over all 512 values, RoPE on the last 64, and group
// quantisation of the first 448.
//
//   input [tokens, heads, 512]  ->  out: 448 fp8 values, each e8m0 scale twice, zeros
//                                   rope_out: 64 values
//
// A subwarp takes one (token, head) row; the first blocks take the keys, the rest the
// queries. The rotary part is the last chunk of the subwarp's last eight lanes. Bound by memory.
//
// Without kHasV4Sizes a head may be narrower, and ends where a full one would. It may rotate 128.
#pragma once

#include "kernels/common/placement.h"
#include "kernels/common/rotary.h"
#include "kernels/common/row.h"
#include "params/quantize.h"

namespace aiter_like {

template <class X, class Row, int kBlockThreads, int kResidentBlocks, bool kHasV4Sizes = true>
struct NormRopeQuant {
  using Params = NormRopeQuantParams;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = kResidentBlocks;
  static constexpr int kRows = kThreads / Row::kLanes;
  static constexpr int kPairs = kChunk / 2;
  static_assert(Row::kWidth == kV4HeadDim);

  using Half = Packed<float, kPairs>;

  static void launch(const Params& p, const Stream& stream) {
    const int64_t blocks = ceil_div(p.sides[0].rows, kRows) + ceil_div(p.sides[1].rows, kRows);
    launch_kernel<NormRopeQuant>({blocks}, p, stream);
  }

  static AL_DEVICE void run(const Params& p) {
    const int head_dim = kHasV4Sizes ? kV4HeadDim : p.head_dim, first = kV4HeadDim - head_dim;
    const int rope_dim = kHasV4Sizes ? kV4RopeDim : p.rope.dim, half_lanes = rope_dim / kChunk / 2;
    const unsigned first_row = blockIdx.x * kRows, key_rows = round_up(p.sides[0].rows, kRows);
    const bool is_query = first_row >= key_rows;
    const Params::Side& side = p.sides[is_query];
    const int row = first_row - (is_query ? key_rows : 0) + Row::subwarp();
    // A subwarp past the last row follows row 0 and stores nothing, as shuffles need whole waves.
    const auto [token, head] = side.heads.divmod(row < side.rows ? row : 0);
    const auto raw = Row::load_row(side.input.at<X>(token, head), head_dim, first);
    const int64_t position = p.positions[token], slot = p.paged.slots ? p.paged.slots[token] : 0;
    const auto weight = side.weight
                            ? Row::load_row(static_cast<const X*>(side.weight), head_dim, first)
                            : filled<Row::kChunks>(narrow<X>(filled<kChunk>(1.f)));

    const Place place = p.paged.slots ? place_of(p.paged, slot) : Place{token, 0};
    const bool is_live = row < side.rows && place && p.rope.positions.holds(position);
    // In NeoX order, two lanes that are `half_lanes` apart take half of the pairs that they share.
    const int lane = Row::lane() & (2 * half_lanes - 1), is_upper = lane >= half_lanes;
    const int pair_lane = p.rope.is_neox ? (lane & (half_lanes - 1)) * 2 + is_upper : lane;
    const auto angles = table_angles<X, kPairs>(p.rope, is_live ? int(position) : 0, pair_lane);

    auto values = Row::widen_row(raw);
    Row::rms_norm(values, weight, head_dim, p.eps);

    auto halves = bit_cast<Array<Half, 2>>(values[Row::kChunks - 1]);
    if (p.rope.is_neox) {
      AL_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const uint32_t low = halves[0].word[i], high = halves[1].word[i];
        const uint32_t given = is_upper ? low : high;
        const uint32_t other = half_lanes == 4 ? shuffle_xor<4>(given) : shuffle_xor<8>(given);
        halves[0].word[i] = is_upper ? other : low;
        halves[1].word[i] = is_upper ? high : other;
      }
    }
    if (is_live && Row::lane() >= Row::kLanes - 2 * half_lanes) {
      const RotaryPairs<kPairs> pairs(rope_dim, p.rope.is_neox, pair_lane);
      pairs.store_runs(side.rope_out.at<X>(place.page, place.row, head),
                       pairs.rotate(halves, angles));
    }

    const int width = is_live ? head_dim - rope_dim : 0;
    char* const out = side.out.at(is_live ? place.page : 0, place.row, head);
    if (!is_fp8(side.out.dtype))
      return Row::store_row(reinterpret_cast<X*>(out), width, values, first);
    write_quantized(side, out, width, first, rope_dim, values);
  }

  static AL_DEVICE void write_quantized(const Params::Side& side, char* out, int width, int first,
                                        int rope_dim, const Row::Values& values) {
    static_assert(Row::kChunks <= 4 && Row::kLanes * 4 == kV4RopeDim);
    const int log2_group = side.log2_group_size;
    const auto amax = group_maxima(values, log2_group);
    typename Row::Values scaled;
    uint32_t scales = 0;  // a byte for each of this lane's chunks
    AL_UNROLL
    for (int c = 0; c < Row::kChunks; ++c) {
      const E8M0 scale = E8M0::covering(amax[c], side.out.dtype);
      scales |= scale.byte << 8 * c;
      scaled[c] = values[c] * scale.reciprocal();
    }
    // Each lane collects a word of the row's end, so that whole sectors are written at once.
    const auto twice = [&](int group) {
      const unsigned chunk = (first + (group << log2_group)) / kChunk;
      const uint32_t theirs = shuffle(scales, lane_id() - Row::lane() + chunk % Row::kLanes);
      return chunk < (kV4HeadDim - rope_dim) / kChunk
                 ? (theirs >> chunk / Row::kLanes * 8 & 0xFF) * 0x101
                 : 0;
    };
    const uint32_t word = twice(2 * Row::lane()) | twice(2 * Row::lane() + 1) << 16;
    if (uint32_t* const end = reinterpret_cast<uint32_t*>(out + kV4HeadDim - first - rope_dim);
        width) {
      end[Row::lane()] = word;
      if (rope_dim > kV4RopeDim) end[Row::kLanes + Row::lane()] = 0;
    }
    const auto all = to_fp8(bit_cast<Floats<Row::kChunks * kChunk>>(scaled), side.out.dtype);
    const auto quantized = bit_cast<typename Row::template Raw<fp8>>(all);
    AL_UNROLL
    for (int c = 0; c < Row::kChunks; ++c) {
      if (Row::is_in_row(c, width, first))
        store(reinterpret_cast<fp8*>(out) + Row::column(c) - first, quantized[c]);
    }
  }

  // All chunks go through each shuffle together, so that their latencies overlap.
  static AL_DEVICE auto group_maxima(const Row::Values& values, int log2_group) {
    Floats<Row::kChunks> amax;
    AL_UNROLL
    for (int c = 0; c < Row::kChunks; ++c) amax[c] = max_abs(values[c]);
    const auto larger = [](auto a, const auto& b) {
      AL_UNROLL
      for (int c = 0; c < Row::kChunks; ++c) a[c] = fmaxf(a[c], b[c]);
      return a;
    };
    amax = subwarp_reduce<32 / kChunk>(amax, larger);
    return log2_group == 5 ? amax : larger(amax, shuffle_xor<32 / kChunk>(amax));
  }
};

}  // namespace aiter_like
