// All that 32 tokens do to a state S, in a form that does not depend on S:
//
//   R = V - key_factor (K S^T)                    what the values add to what S recalls
//   O = query_factor (Q S^T) + mix[:, 32:] R
//   S = S decay + (mix[:, :32] R)^T written_keys
//
// docs/kernels/deltanet.md derives it. Rows past a request's last token are zeros.
#pragma once

#include "fragment.h"
#include "params/deltanet.h"

namespace aiter_like {

constexpr int kGroupThreads = 128;  // that prepare a chunk together

template <class X, bool kPerChannel>
struct Chunk {
  using Keys = SwizzledTile<X, kChunkTokens, kMaxKeyDim>;

  // With a gate for each head these are the inputs as they came. Otherwise q and k[0] are decayed
  // from the chunk's start, and k[1] to its end.
  Keys q, k[1 + kPerChannel];
  SwizzledTile<X, kChunkTokens, 2 * kChunkTokens> mix;
  float key_factor[kChunkTokens], query_factor[kChunkTokens];
  float decay[kPerChannel ? kMaxKeyDim : 8];

  AL_DEVICE const Keys& written_keys() const { return k[kPerChannel]; }

  // The part that is not a copy of the inputs.
  static constexpr int kSavedBytes = saved_chunk_bytes(kPerChannel);
  AL_DEVICE char* saved() {
    static_assert(sizeof(Chunk) == kSavedBytes + (kPerChannel ? 0 : 2 * sizeof(Keys)));
    return reinterpret_cast<char*>(this + 1) - kSavedBytes;
  }
};

// Past the last chunk the count is not positive.
AL_DEVICE TokenRange chunk_tokens(const Prompt& prompt, int index) {
  const int done = index * kChunkTokens;
  return {prompt.first_token + done, min(prompt.tokens - done, kChunkTokens)};
}

// A thread's share of the 16-byte pieces of a tile of 32 rows, and their place in a tensor.
template <class X, int kColumns, int kThreads>
struct TilePieces {
  static constexpr int kInRow = kColumns / 8, kRowsAtOnce = kThreads / kInRow;
  static constexpr int kCount = kChunkTokens / kRowsAtOnce;

  static AL_DEVICE int row(int i) { return threadIdx.x % kThreads / kInRow + i * kRowsAtOnce; }
  static AL_DEVICE int column() { return threadIdx.x % kInRow * 8; }
  static AL_DEVICE X* place(auto& tile, int i) { return tile.at(row(i), column()); }

  // Null past the last token, or from column `width` on.
  static AL_DEVICE const char* source(const Strided<2>& tensor, TokenRange tokens, int head,
                                      int first_column, int width, int i) {
    const char* const first =
        tensor.at(tokens.first + row(0), head) + (first_column + column()) * sizeof(X);
    const bool exists = row(i) < tokens.count && first_column + column() < width;
    return exists ? first + i * kRowsAtOnce * tensor.byte_stride[0] : nullptr;
  }
};

}  // namespace aiter_like
