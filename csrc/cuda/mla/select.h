// The MLA kernels that NVIDIA GPUs run, dense and sparse.
// AL_INSTANCES: 0 1 2 11 12
// AL_INSTANCES(sm90): 3 4 5 13 14 15
#pragma once

#include "kernels/attention/common/kernel_table.h"
#if AL_HOPPER_KERNELS
#include "mla/sm90/cp_async.h"
#include "mla/sm90/quantized/kernel.h"
#include "mla/sm90/swap_ab.h"
#include "mla/sm90/tma.h"
#else
#include "kernels/attention/mla/portable.h"
#endif

namespace aiter_like {

// clang-format off
#if AL_HOPPER_KERNELS
// A row for a dense call on a cache of kFormat, whose other inputs may have any of kOthers.
template <int kInstance, Features kTile, Features kFormat, Features kOthers, Features kKeySource>
using QuantizedRow = Row<kInstance, Sm90MlaQuantized, kTile | (kTile == kM64 ? kInvariant : 0) | kShortRuns | kFormat | kOthers,
                         kKeySource != kSlotList, kFormat>;

// A kernel for 16-bit rows alone is less than half as long as one for any, and a small batch waits
// less for its instructions.
template <class X, class Params, Features kKeySource>
using MlaTable = MlaTableOf<X, Params, kKeySource,
  QuantizedRow<6, kM16, kE4M3Rows | kFp8Queries, 0,        kKeySource>,
  QuantizedRow<6, kM32, kE4M3Rows | kFp8Queries, 0,        kKeySource>,
  QuantizedRow<6, kM64, kE4M3Rows | kFp8Queries, 0,        kKeySource>,
  QuantizedRow<7, kM64, kE4M3Rows | kFp8Queries, k16BitRows, kKeySource>,
  QuantizedRow<7, kM16, kE4M3Rows, k16BitRows,             kKeySource>,
  QuantizedRow<7, kM32, kE4M3Rows, k16BitRows,             kKeySource>,
  QuantizedRow<8, kM64, kE4M3Rows, k16BitRows,             kKeySource>,
  QuantizedRow<9, kM16, kE2M1Rows, k16BitRows | kE4M3Rows, kKeySource>,
  QuantizedRow<9, kM32, kE2M1Rows, k16BitRows | kE4M3Rows, kKeySource>,
  QuantizedRow<8, kM64, kE2M1Rows, k16BitRows | kE4M3Rows, kKeySource>,
  Row<1, Sm90MlaSwapAB,  kM16 | kShortRuns | k16BitRows>,
  Row<2, Sm90MlaSwapAB,  kM16 | kAnyMlaRows | kMlaScoreOptions<kKeySource>>,
  Row<1, Sm90MlaSwapAB,  kM32 | kShortRuns | k16BitRows>,
  Row<3, Sm90MlaSwapAB,  kM32 | kAnyMlaRows | kMlaScoreOptions<kKeySource>>,
  Row<5, Sm90MlaTma,     kM64 | kInvariant | k16BitRows, kKeySource != kSlotList>,
  Row<5, Sm90MlaCpAsync, kM64 | kInvariant | kShortRuns | k16BitRows>,
  Row<4, Sm90MlaCpAsync, kM64 | kInvariant | kAnyMlaRows | kMlaScoreOptions<kKeySource>>>;
#else
template <class P> using PortableM16 = PortableMla<P, 4, 2>;
template <class P> using PortableM32 = PortableMla<P, 4, 1>;

template <class X, class Params, Features kKeySource>
using MlaTable = MlaTableOf<X, Params, kKeySource,
  Fp8Row<1, PortableM16, kM16 | kShortRuns | kIrregularRows, kNativeFp8 && kKeySource != kSlotList>,
     Row<1, PortableM16, kM16 | kAnyMlaRows | kMlaScoreOptions<kKeySource>>,
  Fp8Row<2, PortableM32, kM32 | kInvariant | kShortRuns | kIrregularRows, kNativeFp8 && kKeySource != kSlotList>,
     Row<2, PortableM32, kM32 | kInvariant | kAnyMlaRows | kMlaScoreOptions<kKeySource>>>;
#endif
// clang-format on

}  // namespace aiter_like
