// The MLA kernels that AMD GPUs run, dense and sparse. Not measured.
// AL_INSTANCES: 0 1 2 11 12
#pragma once

#include "kernels/attention/common/kernel_table.h"
#include "mla/cdna/m64.h"

namespace aiter_like {

// gfx942's LDS holds one block of either, with one tile of keys and no widened copy of it.
constexpr int kMlaTilesInLds = AL_ARCH == 942 ? 1 : 2;

// clang-format off
template <class P> using MlaMatrix = IfFp8Scores<P, WaveMatrixFp8, WaveMatrix<typename P::Element, 4>>;
template <class P> using PortableM16 = PortableMla<P, 4, kMlaTilesInLds, MlaMatrix<P>>;
template <class P> using M64Values = std::conditional_t<AL_ARCH == 942, MlaMatrix<P>, WaveMatrix<IfFp8Scores<P, fp16>, 4>>;
template <class P> using CdnaM64 = CdnaMlaM64<P, kMlaTilesInLds, M64Values<P>, MlaMatrix<P>>;

template <class X, class Params, Features kKeySource>
using MlaTable = MlaTableOf<X, Params, kKeySource,
  Fp8Row<1, PortableM16, kM16 | kShortRuns | kIrregularRows, kKeySource != kSlotList>,
     Row<1, PortableM16, kM16 | kAnyMlaRows | kMlaScoreOptions<kKeySource>>,
  Fp8Row<2, CdnaM64,     kM64 | kInvariant | kShortRuns | kIrregularRows, kKeySource != kSlotList>,
     Row<2, CdnaM64,     kM64 | kInvariant | kAnyMlaRows | kMlaScoreOptions<kKeySource>>>;
// clang-format on

}  // namespace aiter_like
