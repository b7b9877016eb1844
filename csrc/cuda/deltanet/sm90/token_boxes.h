// Copies 64 columns of a chunk's tokens by TMA, and never touches the tokens after them.
#pragma once

#include <ptx/tma.h>

#include "params/deltanet.h"
#include "sm90/pipeline.h"

namespace aiter_like {

// The tensor has two axes of tokens: where a chunk ends, and the 32 rows before that. The box of a
// short chunk starts part of the way along the second, so that its other rows lie outside. Those
// are loaded as zeros, and are not stored.
class TokenBoxes {
 public:
  TokenBoxes(int device, const Strided<2>& tensor, int tokens, int heads, int columns)
      : map_(ptx::tensor_map(device, tensor.data - kChunkTokens * tensor.byte_stride[0], columns,
                             {{kChunkTokens, tensor.byte_stride[0], kChunkTokens},
                              {tokens + int64_t{1}, tensor.byte_stride[0], 1},
                              {heads, tensor.byte_stride[1], 1}})) {}

  AL_DEVICE void load(const void* to, const Barrier& landed, TokenRange tokens, int head,
                      int column) const {
    ptx::tma_load(ptx::shared_address(to), map_, landed.address(), column,
                  kChunkTokens - tokens.count, tokens.first + tokens.count, head);
  }

  AL_DEVICE void store(const void* from, TokenRange tokens, int head, int column) const {
    ptx::tma_store(ptx::shared_address(from), map_, column, kChunkTokens - tokens.count,
                   tokens.first + tokens.count, head);
  }

 private:
  ptx::TensorMap map_;
};

}  // namespace aiter_like
