// All that 32 tokens do to a state S, in a form that does not depend on S:
//
//   R = V - key_factor (K S^T)                    what the values add to what S recalls
//   O = query_factor (Q S^T) + mix[:, 32:] R
//   S = S decay + (mix[:, :32] R)^T written_keys
//
// docs/kernels/deltanet.md derives it. Rows past a request's end repeat its last token or are
// zeros, with a beta and a gate of 0.
#pragma once

#include "copies.h"
#include "fragment.h"
#include "params/deltanet.h"

namespace aiter_like {

constexpr int kGroupWaves = 4;  // that prepare a chunk, or share a tile of values
constexpr int kGroupThreads = kGroupWaves * kWaveSize;

// The keys, and below them the queries.
template <class X>
using QueriesAndKeys = SwizzledTile<X, 2 * kChunkTokens, kMaxKeyDim>;

// Of 16 of those rows.
template <class X>
struct RowProducts {
  typename Fragment<X>::template Sums<kChunkTokens> with_keys;
  typename Fragment<X>::template Sums<16> with_own;
};

template <class X, int kDecays>
struct Mixing {
  SwizzledTile<X, kChunkTokens, 2 * kChunkTokens> mix;
  float key_factor[kChunkTokens], query_factor[kChunkTokens];
  float decay[kDecays];
};

// What the solve takes, in shared memory.
struct KeyProducts {
  static constexpr int kPitch = kChunkTokens + 4;  // spreads rows over banks

  alignas(16) float with_keys[2][kChunkTokens][kPitch];  // [of keys, of queries][later][earlier]
  float squares[2][kChunkTokens];                        // of keys, of queries
  float beta[kChunkTokens];
  float gains[2][2 * kChunkTokens];  // the solve's own
};

template <class X, bool kPerChannel>
struct Chunk;

// With a gate for each head, the queries and keys are the inputs as they came.
template <class X>
struct Chunk<X, false> {
  using Prepared = Mixing<X, 8>;

  QueriesAndKeys<X> inputs;
  Prepared mixing;

  AL_DEVICE Prepared& prepared() { return mixing; }
  AL_DEVICE const auto& written_keys() const { return inputs; }
};

template <class X>
struct Chunk<X, true> {
  using Prepared = Chunk;

  QueriesAndKeys<X> inputs;                           // decayed from the chunk's start
  SwizzledTile<X, kChunkTokens, kMaxKeyDim> written;  // the keys, decayed to its end
  Mixing<X, kMaxKeyDim> mixing;

  AL_DEVICE Prepared& prepared() { return *this; }
  AL_DEVICE const auto& written_keys() const { return written; }
};

// The entries for this lane's columns of a Fragment's sums.
template <class F, int kColumns>
AL_DEVICE Floats<kColumns / 4> by_column(const float* entries) {
  Array<Packed<float, F::kRun>, kColumns / 4 / F::kRun> runs;
  AL_UNROLL
  for (int i = 0; i < kColumns / 4; i += F::kRun)
    runs[i / F::kRun] = load<F::kRun>(entries + F::column(i));
  return bit_cast<Floats<kColumns / 4>>(runs);
}

// Past the last chunk, it is the last chunk again.
AL_DEVICE TokenRange chunk_tokens(const Prompt& prompt, int index) {
  const int done = min(index, (prompt.tokens - 1) / kChunkTokens) * kChunkTokens;
  return {prompt.first_token + done, min(prompt.tokens - done, kChunkTokens)};
}

// A thread's share of the 16-byte pieces of 32 rows of kBytes.
template <int kBytes, int kThreads>
struct RowPieces {
  static constexpr int kInRow = kBytes / 16, kRowsAtOnce = kThreads / kInRow;
  static constexpr int kCount = kChunkTokens / kRowsAtOnce;

  // Calls `f(first + i, to, from, exists)` for each. Rows have `width` bytes from `offset` on, and
  // `place(row, byte)` is where they go.
  static AL_DEVICE void for_each(const Strided<2>& tensor, TokenRange tokens, int head, int offset,
                                 int width, int first, auto place, auto f) {
    const uint32_t byte = threadIdx.x % kInRow * 16, stride = tensor.byte_stride[0];
    const char* const from = tensor.at(tokens.first, head) + offset + byte;
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int row = threadIdx.x % kThreads / kInRow + i * kRowsAtOnce;
      f(first + i, place(row, byte), from + uint64_t(uint32_t(min(row, tokens.count - 1))) * stride,
        int(byte) < width);
    }
  }

  // For a tile of 16-bit values.
  static AL_DEVICE void for_tile(const Strided<2>& tensor, TokenRange tokens, int head,
                                 int first_column, int columns, int first, auto& tile, auto f) {
    for_each(
        tensor, tokens, head, 2 * first_column, 2 * (columns - first_column), first,
        [&](int row, int byte) { return tile.at(row, byte / 2); }, f);
  }
};

template <class X, int kThreads>
AL_DEVICE void for_pieces_of_keys(const DeltaRuleParams& p, TokenRange tokens, int head, int first,
                                  QueriesAndKeys<X>& to, auto f) {
  using Pieces = RowPieces<2 * kMaxKeyDim, kThreads>;
  const int key_head = p.group.div(head);
  AL_UNROLL
  for (int is_query = 0; is_query < 2; ++is_query) {
    const auto place = [&](int row, int byte) {
      return to.at(row, byte / 2) + is_query * kChunkTokens * 64;
    };
    Pieces::for_each(is_query ? p.q : p.k, tokens, key_head, 0, 2 * p.key_dim,
                     first + is_query * Pieces::kCount, place, f);
  }
}

// Copies that wait in registers have landed already.
template <int kAhead = 0>
AL_DEVICE void await_all_copies() {
  if constexpr (stages_for(1) > 1) await_copies<kAhead>();
}

// What `for_each` takes to start copies, and to land them.
AL_DEVICE auto starting(auto& copies) {
  return [&](int i, void* to, const char* from, bool exists) {
    if (!from) __builtin_unreachable();
    copies.start(i, to, CopySource::of(exists ? from : nullptr), 0);
  };
}

AL_DEVICE auto landing(auto& copies) {
  return [&](int i, void* to, const char*, bool) { copies.land(i, to); };
}

}  // namespace aiter_like
