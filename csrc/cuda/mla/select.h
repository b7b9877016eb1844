// The MLA kernels that NVIDIA GPUs run, dense and sparse.
// AL_INSTANCES: 0 1 2 11 12
// AL_INSTANCES(sm90): 3 4 5 13 14 15
#pragma once

#include "kernels/attention/common/kernel_table.h"
#if AL_HOPPER_KERNELS
#include "mla/sm90/cp_async.h"
#include "mla/sm90/fp8/kernel.h"
#include "mla/sm90/swap_ab.h"
#include "mla/sm90/tma.h"
#else
#include "kernels/attention/mla/portable.h"
#endif

namespace aiter_like {

// clang-format off
#if AL_HOPPER_KERNELS
// Without fp8 a kernel is less than half as long, and a small batch waits less for its instructions.
template <class X, class Params, Features kKeySource>
using MlaTable = MlaTableOf<X, Params, kKeySource,
  Row<1, Sm90MlaSwapAB,  kM16 | kShortRuns | k16BitRows>,
  Row<2, Sm90MlaSwapAB,  kM16 | kShortRuns | kAnyFormat | kFp8Queries>,
  Row<1, Sm90MlaSwapAB,  kM32 | kShortRuns | k16BitRows>,
  Row<3, Sm90MlaSwapAB,  kM32 | kShortRuns | kAnyFormat | kFp8Queries>,
  Row<5, Sm90MlaTma,     kM64 |              k16BitRows, kKeySource != kSlotList>,
  Row<5, Sm90MlaCpAsync, kM64 | kShortRuns | k16BitRows>,
  Row<4, Sm90MlaCpAsync, kM64 | kShortRuns | kAnyFormat | kFp8Queries>,
  Row<6, Sm90MlaFp8,     kM16 | kTmaSingleScales, kKeySource != kSlotList>,
  Row<6, Sm90MlaFp8,     kM32 | kTmaSingleScales, kKeySource != kSlotList>,
  Row<6, Sm90MlaFp8,     kM64 | kTmaSingleScales, kKeySource != kSlotList>,
  Row<7, Sm90MlaFp8,     kM16 | kTmaGroupScales,  kKeySource != kSlotList>,
  Row<7, Sm90MlaFp8,     kM32 | kTmaGroupScales,  kKeySource != kSlotList>,
  Row<8, Sm90MlaFp8,     kM64 | kTmaGroupScales,  kKeySource != kSlotList>>;
#else
template <class P> using PortableM16 = PortableMla<P, 4, 2>;
template <class P> using PortableM32 = PortableMla<P, 4, 1>;

template <class X, class Params, Features kKeySource>
using MlaTable = MlaTableOf<X, Params, kKeySource,
  Fp8Row<1, PortableM16, kM16 | kShortRuns, kNativeFp8 && kKeySource != kSlotList>,
     Row<1, PortableM16, kM16 | kShortRuns | kAnyFormat | kFp8Queries>,
  Fp8Row<2, PortableM32, kM32 | kShortRuns, kNativeFp8 && kKeySource != kSlotList>,
     Row<2, PortableM32, kM32 | kShortRuns | kAnyFormat | kFp8Queries>>;
#endif
// clang-format on

}  // namespace aiter_like
