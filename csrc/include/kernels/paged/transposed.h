// Writes keys and values to caches in which neighbouring tokens, not channels, are adjacent.
//
//   key, value [tokens, heads, head_dim]  ->  the layouts in params/paged.h
//
// Adjacent lanes take the same chunk of 16 adjacent tokens, and the lanes after them the next
// chunk. So loads use whole sectors, and so do the keys' stores wherever the slots are consecutive.
// Where 8 tokens fill an aligned run of slots, their lanes also transpose the values, and each
// stores one channel of all 8 at once. Other values go one by one. Bound by memory.
#pragma once

#include "kernels/common/placement.h"
#include "kernels/common/row.h"
#include "params/paged.h"

namespace aiter_like {

struct TransposedLaunch : TransposedCacheParams {
  FastDiv column_blocks;  // across all heads
};

// Among kChunk adjacent lanes, element i of lane j becomes element j of lane i.
template <int kStep = kChunk / 2, class T>
AL_DEVICE Array<T, kChunk> transpose_lanes(Array<T, kChunk> x) {
  const bool is_upper = lane_id() & kStep;
  const auto lower = [](int nth) { return nth / kStep * 2 * kStep + nth % kStep; };
  Array<T, kChunk / 2> traded;
  AL_UNROLL
  for (int n = 0; n < kChunk / 2; ++n) {
    traded[n].bits = is_upper ? +x[lower(n)].bits : +x[lower(n) + kStep].bits;
  }
  traded = shuffle_xor<kStep>(traded);
  AL_UNROLL
  for (int n = 0; n < kChunk / 2; ++n) {
    if (is_upper) x[lower(n)] = traded[n];
    if (!is_upper) x[lower(n) + kStep] = traded[n];
  }
  if constexpr (kStep > 1) return transpose_lanes<kStep / 2>(x);
  return x;
}

template <class X, int kBlockThreads, int kChunks>
struct WriteTransposed {
  using Params = TransposedLaunch;
  static constexpr int kThreads = kBlockThreads, kTokens = 16;
  static constexpr int kPassWidth = kThreads / kTokens * kChunk, kWidth = kPassWidth * kChunks;

  static void launch(const TransposedCacheParams& p, const Stream& stream) {
    const int64_t column_blocks = ceil_div(p.heads * p.head_dim.divisor, kWidth);
    launch_kernel<WriteTransposed>({ceil_div(p.tokens, kTokens) * column_blocks},
                                   Params{p, FastDiv::by(column_blocks)}, stream);
  }

  struct Factors {
    float key, value;
    bool are_good;

    AL_DEVICE Factors(const Params& p, int head)
        : key(p.key_scale.load(head)), value(p.value_scale.load(head)) {
      are_good = p.key_scale.admits(key) && p.value_scale.admits(value);
      key = p.key_scale.factor(key), value = p.value_scale.factor(value);
    }
  };

  static AL_DEVICE int head_of(const Params& p, int column) {
    return min(p.head_dim.div(column), p.heads - 1);
  }

  // A lane past the last token or head loads the last one again, as shuffles need whole waves.
  static AL_DEVICE void run(const Params& p) {
    const auto [token_block, column_block] = p.column_blocks.divmod(blockIdx.x);
    const int own_token = token_block * kTokens + threadIdx.x % kTokens;
    const int token = min(own_token, p.tokens - 1);
    const int first_column = column_block * kWidth + threadIdx.x / kTokens * kChunk;
    const int64_t slot = p.paged.slots[token];
    Array<Packed<X, kChunk>, kChunks> keys, values;
    AL_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      const auto [own_head, channel] = p.head_dim.divmod(first_column + c * kPassWidth);
      const int head = min(own_head, p.heads - 1);
      keys[c] = load<kChunk>(p.key.at<X>(token, head) + channel);
      values[c] = load<kChunk>(p.value.at<X>(token, head) + channel);
    }
    const bool scales_by_head = p.key_scale.head_stride || p.value_scale.head_stride;
    Factors factors(p, scales_by_head ? head_of(p, first_column) : 0);
    const Place place = own_token < p.tokens ? place_of(p.paged, slot) : Place{};

    const int nth = lane_id() % kChunk, first_slot = shuffle(int(slot), lane_id() - nth);
    const bool is_in_run = place && first_slot % kChunk == 0 && slot == int64_t{first_slot} + nth;
    const bool has_runs = p.has_aligned_runs && ballot(is_in_run) == kAllLanes;

    const DType dtype = p.key_cache.dtype;
    AL_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      const int column = first_column + c * kPassWidth;
      if (is_fp8(dtype)) {
        if (c > 0 && scales_by_head) factors = Factors(p, head_of(p, column));
        write(p, factors.are_good ? place : Place{}, has_runs, column,
              to_fp8<true>(widen(keys[c]) * factors.key, dtype),
              to_fp8<true>(widen(values[c]) * factors.value, dtype));
      } else {
        write(p, place, has_runs, column, keys[c], values[c]);
      }
    }
  }

  template <class T>
  static AL_DEVICE void write(const Params& p, Place place, bool has_runs, int column,
                              const Packed<T, kChunk>& key, const Packed<T, kChunk>& value) {
    auto elements = bit_cast<Array<T, kChunk>>(value);
    if (has_runs) elements = transpose_lanes(elements);
    const auto [head, channel] = p.head_dim.divmod(column);
    if (!place || head >= p.heads) return;

    const auto [key_run, in_key_run] = p.x.divmod(channel);
    store(p.key_cache.at<T>(place.page, head, key_run, place.row) + in_key_run, key);
    const int nth = has_runs ? lane_id() % kChunk : 0;
    const auto [value_run, in_value_run] = p.y.divmod(place.row - nth);
    char* to = p.value_cache.at(place.page, head, value_run, channel + nth, in_value_run);
    if (has_runs) return store(reinterpret_cast<T*>(to), bit_cast<Packed<T, kChunk>>(elements));
    AL_UNROLL
    for (int i = 0; i < kChunk; ++i, to += p.value_cache.byte_stride[3]) {
      *reinterpret_cast<T*>(to) = elements[i];
    }
  }
};

}  // namespace aiter_like
