// Kernels that multiply fp8 queries by fp8 keys as they are. Their P V is in fp16, which holds
// every e4m3 value and is the quickest to widen to: three bits are too few for P.
#pragma once

#include "kernels/attention/common/kernel_table.h"
#include "matrix.h"

namespace aiter_like {

constexpr Features kFp8Scores = kNativeFp8 | kFp8Queries;

template <class Policy>
constexpr bool kHasFp8Scores = (Policy::kFeatures & (kAnyFormat | kFp8Queries)) == kFp8Scores;

// One type for such a kernel, and another for the rest.
template <class Policy, class Fp8, class Other = typename Policy::Element>
using IfFp8Scores = std::conditional_t<kHasFp8Scores<Policy>, Fp8, Other>;

// For the GPU's own e4m3.
template <int kCount>
AL_DEVICE Packed<fp16, kCount> e4m3_run_to_fp16(const Packed<fp8, kCount>& values) {
  Array<Packed<fp16, 4>, kCount / 4> words;
  AL_UNROLL
  for (int w = 0; w < kCount / 4; ++w) words[w] = native_e4m3_to_fp16(values.word[w]);
  return bit_cast<Packed<fp16, kCount>>(words);
}

// The row of such a kernel, which suits no other queries.
template <int kInstance, template <class> class Kernel, Features kOthers, bool kExists = true>
using Fp8Row = Row<kInstance, Kernel, kOthers | kFp8Scores, kExists, kFp8Queries>;

}  // namespace aiter_like
