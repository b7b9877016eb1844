// Moves the parts of each token to dense outputs or a paged cache, rotating and casting on the way.
//
//   from [tokens, heads, width]  ->  to [tokens, heads, width] or to[page, row] [heads, width]
//
// The unit of work is an item: a chunk from each half of a row. That holds whole pairs in either
// rotary style, so it is safe in place, and neighbouring lanes touch neighbouring memory. A thread
// takes the same item of kHeads heads, which share their place and angles. Threads are
// numbered token by token through all parts, so no lane idles however short a part is, and slices
// of one tensor are read together.
//
// Bound by memory, and for small batches by chains of dependent loads. So a thread requests its
// data and its token's indices together. And the blocks of every kThreads tokens start with a
// prefetch block, which follows the indices of later tokens so that those find them in the cache.
#pragma once

#include "kernels/common/chunk.h"
#include "kernels/common/placement.h"
#include "kernels/common/rotary.h"
#include "kernels/common/row.h"

namespace aiter_like {

template <class X>
struct NoAngles {
  using Params = PartsParams;
  static constexpr bool kRotates = false;
};

struct PartThreads {
  FastDiv token_threads;
  FastDiv group_blocks;  // a prefetch block, and the blocks that move kThreads tokens
  int prefetch_lead;     // in block groups
  int first_thread[PartsParams::kMaxParts];  // of each part within a token
};

// `Source` gives the angles. It has:
//   Params                              PartsParams and what it needs besides
//   kRotates                            if false, nothing else is used
//   position_of(p, token)
//   admits(p, position)                 false, after reporting a fault, if it has no angles
//   angles<kAligned>(p, position, runs) of two runs of kPairRun pairs, given the first of each
template <class X, bool kAligned, class Source, int kBlockThreads, int kHeads, int kResidentBlocks>
struct WriteParts {
  struct Params : PartThreads, Source::Params {};
  using Item = Array<Packed<X, kChunk>, 2>;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = kResidentBlocks;

  static void launch(const Source::Params& given, const Stream& stream) {
    Params p{{}, given};
    int threads = 0;
    for (int i = 0; i < p.kMaxParts; ++i) {
      p.parts[i].split_lone_head(kHeads);
      p.first_thread[i] = threads;
      threads += ceil_div(p.parts[i].heads, kHeads) * p.parts[i].row_items.divisor;
    }
    p.token_threads = FastDiv::by(threads);
    p.group_blocks = FastDiv::by(1 + threads);
    // Half of the resident blocks, as measured on an H100: any earlier, and L2 has forgotten.
    p.prefetch_lead = ceil_div(kResidentBlocks * stream.compute_units / 2, 1 + threads);
    const int movers = ceil_div(threads * p.tokens, kThreads);
    launch_kernel<WriteParts>({movers ? movers + ceil_div(p.tokens, kThreads) : 0}, p, stream);
  }

  // Any fault that this meets, the token's own threads would report too.
  static AL_DEVICE void prefetch_ahead(const Params& p, int block_group) {
    if (block_group == 0) prefetch_page_table(p.placement);
    const int64_t token = (int64_t{block_group} + p.prefetch_lead) * kThreads + threadIdx.x;
    if (token >= p.tokens || !locate(p.placement, TokenAddress(p.placement, token))) return;
    if constexpr (Source::kRotates) Source::admits(p, Source::position_of(p, token));
  }

  // The prefetch blocks share this out, so that no token waits for it.
  static AL_DEVICE void check_indptrs(const Params& p, int block_group) {
    const int thread = block_group * kThreads + threadIdx.x, threads = round_up(p.tokens, kThreads);
    const Placement& table = p.placement;
    if (table.indptr) check_indptr(table.indptr, table.batch.size, table.entries, thread, threads);
    if constexpr (requires { p.indptr; }) {
      if (p.indptr) check_indptr(p.indptr, p.batch, p.rows, thread, threads);
    }
  }

  static AL_DEVICE void run(const Params& p) {
    const auto [block_group, in_group] = p.group_blocks.divmod(blockIdx.x);
    if (in_group == 0) return prefetch_ahead(p, block_group), check_indptrs(p, block_group);
    const int mover = blockIdx.x - block_group - 1;
    const auto [token, nth] = p.token_threads.divmod(mover * kThreads + threadIdx.x);
    if (token >= p.tokens) return;

    const TokenAddress address(p.placement, token);

    int which = 0;
    AL_UNROLL
    for (int i = 1; i < p.kMaxParts; ++i) which += nth >= p.first_thread[i];
    const Part& part = p.parts[which];
    const auto [group, in_row] = part.row_items.divmod(nth - p.first_thread[which]);
    const int head = group * kHeads, heads = part.heads - head;
    const int column[2] = {in_row * kChunk, in_row * kChunk + part.half};
    const int count[2] = {part.half - column[0], part.width - column[1]};

    Array<Item, kHeads> items;
    const char* from = part.from.at(token, head);
    AL_UNROLL
    for (int h = 0; h < kHeads; ++h, from += part.from.byte_stride[1]) {
      AL_UNROLL
      for (int c = 0; c < 2; ++c) {
        items[h][c] = load_first<kAligned, kChunk>(reinterpret_cast<const X*>(from) + column[c],
                                                   h == 0 || h < heads ? count[c] : 0);
      }
    }
    constexpr bool kScalesByHead = !Source::kRotates;  // the others have no registers for that
    float divisor = part.scale.load(kScalesByHead ? head : 0);
    int64_t position = 0;
    if constexpr (Source::kRotates) position = Source::position_of(p, token);

    Angles<kChunk> angles;
    if constexpr (Source::kRotates) {
      if (address.is_padding() && !p.keeps_padding) return;
      if (!Source::admits(p, position)) return;
      const Array<int, 2> runs{p.is_neox ? column[0] : column[0] >> 1,
                               p.is_neox ? column[0] + kPairRun : column[1] >> 1};
      if (part.rotates) angles = Source::template angles<kAligned>(p, position, runs);
    }
    Place place = locate(p.placement, address);
    if (!place && (part.is_paged || !p.keeps_padding)) return;
    if (!part.is_paged) place = {token, 0};
    if (!kScalesByHead && !part.scale.admits(divisor)) return;
    float factor = part.scale.factor(divisor);

    char* to = part.to.at(place.page, place.row, head);
    const auto put = [&]<class T>(const Packed<T, kChunk>& low, const Packed<T, kChunk>& high) {
      store_first<kAligned>(reinterpret_cast<T*>(to) + column[0], count[0], low);
      store_first<kAligned>(reinterpret_cast<T*>(to) + column[1], count[1], high);
    };
    const auto put_fp8 = [&](const Array<Floats<kChunk>, 2>& values) {
      const auto scaled = bit_cast<Floats<2 * kChunk>>(values) * factor;
      const auto quantized =
          bit_cast<Array<Packed<fp8, kChunk>, 2>>(to_fp8<!Source::kRotates>(scaled, part.to.dtype));
      put(quantized[0], quantized[1]);
    };
    AL_UNROLL
    for (int h = 0; h < kHeads; ++h, to += part.to.byte_stride[2]) {
      if (h > 0 && h >= heads) return;
      if (kScalesByHead && h > 0 && part.scale.head_stride)
        factor = part.scale.factor(divisor = part.scale.load(head + h));
      if (kScalesByHead && !part.scale.admits(divisor)) continue;
      if (Source::kRotates && part.rotates) {
        const auto values = rotate_pairs(items[h], p.is_neox, angles);
        is_fp8(part.to.dtype) ? put_fp8(values) : put(narrow<X>(values[0]), narrow<X>(values[1]));
      } else if (is_fp8(part.to.dtype)) {
        put_fp8({widen(items[h][0]), widen(items[h][1])});
      } else {
        put(items[h][0], items[h][1]);
      }
    }
  }
};

// Work that fits on the GPU at one item a thread is done so, which is quickest to finish. Up to
// kPairedRounds times that takes two, and more takes kHeads, to keep more bytes in flight. All give
// the same bits.
template <template <class> class Source, int kThreads, int kHeads, int kResidentBlocks,
          int kPairedRounds = 0, class Params>
void launch_parts(const Params& p, const Stream& stream) {
  constexpr int kThreadsPerUnit = AL_ARCH / 10 == 10 ? 768 : 1024;  // RoPE would spill on sm100
  constexpr int kLightBlocks = kThreadsPerUnit / kThreads;
  const int rounds = ceil_div(p.tokens * p.token_items, stream.compute_units * kThreadsPerUnit);
  with_16bit_type(p.dtype, [&]<class X>(X) {
    if (!p.is_aligned) return WriteParts<X, false, Source<X>, kThreads, 1, 1>::launch(p, stream);
    if (rounds <= 1)
      return WriteParts<X, true, Source<X>, kThreads, 1, kLightBlocks>::launch(p, stream);
    if constexpr (kPairedRounds > 0) {
      if (rounds <= kPairedRounds)
        return WriteParts<X, true, Source<X>, kThreads, 2, kLightBlocks>::launch(p, stream);
    }
    WriteParts<X, true, Source<X>, kThreads, kHeads, kResidentBlocks>::launch(p, stream);
  });
}

}  // namespace aiter_like
