// Single hardware instructions, run on given registers for `aiter-like selftest`.
#pragma once

#include "params/common.h"

namespace aiter_like {

// aiter_like/testing/probe/selftest.py lists these in the same order, with what each must give.
enum class Instruction {
  kShuffleXor,
  kShuffle,
  kUniform,
  kBallot,
  kApproximations,
  kPack16,
  kUnpackFp16,
  kPackFp8,
  kUnpackFp8,
  kMatrixBf16,
  kMatrixFp16,
  kWideMatrixBf16,  // gfx950 only
  kWideMatrixFp16,
  kPermuteBytes,     // AMD only
  kLoadMatrices,     // transposing reads of shared memory; not on gfx942
  kLargeMatrixBf16,  // AMD only: 32 x 32, as deep as the GPU has it
  kLargeMatrixFp16,
  kFp8ToFp16,       // AMD only
  kFp8ToBf16,       // AMD only: with a scale
  kMatrixFp8,       // not on sm80
  kLargeMatrixFp8,  // AMD only
  kWideMatrixFp8,   // gfx950 only: the f8f6f4 forms
  kLargeWideMatrixFp8,
  kLoadFp8Matrices,  // gfx950 only
  kWgmmaFp8,         // sm90a only, for 128 lanes
  kWgmmaFp8FromShared,
  kCount,
};

struct ProbeParams {
  const uint32_t* operands;  // [lanes, 48]: each lane's registers a (8), b (8) and c (32)
  uint32_t* results;         // [lanes, 32]
  int64_t lanes;             // whole waves
  Instruction instruction;
};

void launch(const ProbeParams& params, const Stream& stream);

}  // namespace aiter_like
