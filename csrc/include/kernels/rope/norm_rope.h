// RMSNorm of each head, RoPE and the cache write, for queries, keys and values in one launch.
//
//   input [tokens, heads, width]  ->  out [tokens, heads, width], and stored[page, row] or in fp8
//
// Each block belongs to one part. A subwarp takes a few heads of one token, which share their
// angles, weight and place. A lane holds two chunks of each: whole pairs, or two that do not
// rotate. So only the norm needs shuffles, and `out` may be the input.
//
// Bound by memory. A small batch is bound by latency instead: there a subwarp takes one head, and
// all its loads but those of the angles are issued at once.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/common/chunk.h"
#include "kernels/common/placement.h"
#include "kernels/common/rotary.h"
#include "kernels/common/row.h"
#include "params/norm_rope.h"

namespace aiter_like {

struct NormRopeLaunch : NormRopeParams {
  struct Share {
    int first_block, log2_lanes, subwarp_heads;
    FastDiv token_subwarps;
  } shares[kMaxParts];
};

template <class X, int kBlockThreads, int kMostHeads, int kResidentBlocks>
struct NormRope {
  using Params = NormRopeLaunch;
  using Item = Array<Packed<X, kChunk>, 2>;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = kResidentBlocks;
  static constexpr int kItem = 2 * kChunk, kMostLanes = kMaxNormRopeWidth / kItem;

  static void launch(const NormRopeParams& given, const Stream& stream) {
    Params p{given};
    int64_t items = 0, blocks = 0;
    for (const auto& part : p.parts) items += int64_t{p.tokens} * part.heads * part.width / kItem;
    const int64_t rounds = ceil_div(items, stream.compute_units * kResidentBlocks * kThreads);
    for (int i = 0; i < p.kMaxParts; ++i) {
      const auto& part = p.parts[i];
      const int log2_lanes = std::bit_width(unsigned(std::max(part.width - 1, 0) / kItem));
      const int heads = std::clamp<int64_t>(std::min<int64_t>(rounds, part.heads), 1, kMostHeads);
      const int subwarps = ceil_div(part.heads, heads);
      p.shares[i] = {int(blocks), log2_lanes, heads, FastDiv::by(subwarps)};
      blocks += ceil_div(int64_t{p.tokens} * subwarps << log2_lanes, kThreads);
    }
    launch_kernel<NormRope>({blocks}, p, stream);
  }

  static AL_DEVICE int axis_of(const Params& p, int pair) {
    if (!p.sections_interleave)
      return (pair >= p.sections[0]) + (pair >= p.sections[0] + p.sections[1]);
    const int axis = pair % 3;
    return pair / 3 < (axis == 1 ? p.sections[1] : p.sections[2]) ? axis : 0;
  }

  // Text has the same position on every axis, and so needs one row of the table.
  static AL_DEVICE Angles<kChunk> angles_of(const Params& p, const Array<int, 3>& positions,
                                            int lane) {
    auto angles = table_angles<X, kChunk>(p.rope, positions[0], lane);
    AL_NO_UNROLL
    for (int axis = 1; axis < p.axes; ++axis) {
      const int position = axis == 1 ? positions[1] : positions[2];
      if (position == positions[0]) continue;
      const auto others = table_angles<X, kChunk>(p.rope, position, lane);
      AL_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        if (axis_of(p, lane * kChunk + i) == axis)
          angles.cos[i] = others.cos[i], angles.sin[i] = others.sin[i];
      }
    }
    return angles;
  }

  static AL_DEVICE void run(const Params& p) {
    const int block = blockIdx.x;
    const int which = (block >= p.shares[1].first_block) + (block >= p.shares[2].first_block);
    const Params::Part& part = p.parts[which];
    const Params::Share& share = p.shares[which];
    const int thread = (block - share.first_block) * kThreads + threadIdx.x;
    const int lanes = 1 << share.log2_lanes, lane = thread & (lanes - 1);
    // A subwarp past the last token follows it with no heads, as shuffles need whole waves.
    const auto [own_token, nth] = share.token_subwarps.divmod(thread >> share.log2_lanes);
    const int token = min(own_token, p.tokens - 1), first_head = nth * share.subwarp_heads;
    const int heads = own_token < p.tokens ? min(part.heads - first_head, share.subwarp_heads) : 0;

    Array<PendingIndex, 3> pending{};
    AL_UNROLL
    for (int axis = 0; axis < p.kAxes; ++axis) {
      if (axis < p.axes)
        pending[axis] = PendingIndex::load(p.positions.at(axis, token), p.positions.dtype);
    }
    const PendingIndex slot =
        part.is_paged && token < p.slots ? start_load(p.paged.slots, token) : PendingIndex{};

    const int turning_lanes = part.rotates ? p.rope.dim / kItem : 0;
    const bool turns = lane < turning_lanes;
    RotaryPairs<kChunk> at(p.rope.dim, p.rope.is_neox, lane);
    if (!turns)
      at.column[0] = (turning_lanes + lane) * kChunk, at.column[1] = (lanes + lane) * kChunk;
    const auto count = [&](int c) { return part.width - at.column[c]; };

    Array<Item, kMostHeads> items;
    AL_UNROLL
    for (int h = 0; h < kMostHeads; ++h) {
      const X* const row = part.input.at<X>(token, first_head) + h * part.input.byte_stride[1] / 2;
      AL_UNROLL
      for (int c = 0; c < 2; ++c)
        items[h][c] = load_first<true, kChunk>(row + at.column[c], h < heads ? count(c) : 0);
    }
    Array<Floats<kChunk>, 2> weights = filled<2>(filled<kChunk>(1.f));
    if (part.weight) {
      AL_UNROLL
      for (int c = 0; c < 2; ++c)
        weights[c] =
            load_floats<true, kChunk, X>(part.weight_dtype, part.weight, at.column[c], count(c));
    }
    float divisor = part.scale.load(part.scale_heads.div(first_head));

    bool is_live = true;
    Array<int, 3> positions;
    AL_UNROLL
    for (int axis = 0; axis < p.kAxes; ++axis) {
      const int64_t position = pending[axis].value(p.positions.dtype);
      if (axis < p.axes && !p.rope.positions.holds(position)) is_live = false;
      positions[axis] = position;
    }
    Angles<kChunk> angles{};
    if (turns && is_live) angles = angles_of(p, positions, lane);
    const Place place =
        part.is_paged ? place_of(p.paged, slot.value(p.paged.slots.dtype)) : Place{token, 0};

    // A real loop, which shifts the registers along, keeps the code small.
    AL_NO_UNROLL
    for (int h = 0; h < share.subwarp_heads; ++h) {
      Array<Floats<kChunk>, 2> x{widen(items[0][0]), widen(items[0][1])};
      AL_UNROLL
      for (int i = 1; i < kMostHeads; ++i) items[i - 1] = items[i];
      if (part.has_norm) {
        const float squares =
            subwarp_reduce<kMostLanes>(sum_of_squares(x[0]) + sum_of_squares(x[1]), Sum{}, lanes);
        const float factor = fast_rsqrt(fmaf(squares, fast_reciprocal(part.width), p.eps));
        x = {x[0] * factor * weights[0], x[1] * factor * weights[1]};
      }
      if (h >= heads || !is_live) continue;
      if (turns) x = at.rotate(bit_cast<Array<Packed<float, kChunk>, 2>>(x), angles);

      const int head = first_head + h;
      const auto put = [&]<class T>(char* row, const Array<Packed<T, kChunk>, 2>& runs) {
        AL_UNROLL
        for (int c = 0; c < 2; ++c)
          store_first<true>(reinterpret_cast<T*>(row) + at.column[c], count(c), runs[c]);
      };
      const Item rounded{narrow<X>(x[0]), narrow<X>(x[1])};
      if (part.out) put(part.out.at(token, head), rounded);
      if (!part.stored || !place) continue;
      char* const row = part.stored.at(place.page, place.row, head);
      if (!is_fp8(part.stored.dtype)) {
        put(row, rounded);
        continue;
      }
      if (h > 0 && part.scale.head_stride) divisor = part.scale.load(part.scale_heads.div(head));
      if (!part.scale.admits(divisor)) continue;
      const auto scaled = widen(bit_cast<Packed<X, kItem>>(rounded)) * part.scale.factor(divisor);
      put(row, bit_cast<Array<Packed<fp8, kChunk>, 2>>(to_fp8(scaled, part.stored.dtype)));
    }
  }
};

}  // namespace aiter_like
