// The GQA kernels that AMD GPUs run. Not measured.
// AL_INSTANCES: 0 1 2 3 4
#include <algorithm>

#include "attention/cdna/prefill.h"
#include "kernels/attention/common/kernel_table.h"
#include "kernels/attention/gqa/portable.h"
#include "matrix32.h"

namespace aiter_like {

// A wave holds 32 queries and their outputs. Eight waves have 256 registers each, which serves the
// ping-pong kernel up to 192 columns and the portable one up to 128. Four waves have 512 each.
constexpr bool kHasPingPong = AL_KEY_DIM <= 192;
constexpr bool kHasFp8Rows = AL_KEY_DIM <= 256;
constexpr int kPrefillTileRows = kHasPingPong ? kPingPongRows : kPrefillRows;

template <class P>
using PortableDecode = PortableGqa<P, 1>;
template <class P>
using PingPong = CdnaPrefillPingPong<P, IfFp8Scores<P, fp8>, IfFp8Scores<P, fp16>>;
template <class X>
using PrefillMatrix = WaveMatrix32<X, std::min(AL_VALUE_DIM, 128)>;
template <class P>
using PortablePrefill =
    PortableGqa<P, (AL_KEY_DIM > 128 ? 4 : 8), kPrefillTileRows,
                PrefillMatrix<IfFp8Scores<P, fp16>>, PrefillMatrix<IfFp8Scores<P, fp8>>>;

// clang-format off
using GqaKernels = KernelTable<AL_ELEMENT, AttentionParams, kRagged | kWindow | kAnySoftCap, 0,
  Fp8Row<1, PortableDecode,  kDecode  | kFp8GqaOptions, kHasFp8Rows>,
     Row<1, PortableDecode,  kDecode  | kAnyGqaOption>,
     Row<2, PingPong,        kPrefill | kAnyFormat, kHasPingPong>,
  Fp8Row<2, PingPong,        kPrefill, kHasPingPong>,
     Row<4, PingPong,        kPrefill | kAnyGqaFormat | kCustomMask | kBias | kNarrowHeads | kInvariant, kHasPingPong>,
  Fp8Row<3, PortablePrefill, kPrefill | kFp8GqaOptions | kInvariant, kHasFp8Rows>,
     Row<3, PortablePrefill, kPrefill | kAnyGqaOption | kInvariant>>;
// clang-format on

// A decode block may need all the registers of one of a compute unit's four SIMDs.
constexpr bool kHasSplitKvWarps = false;
constexpr int kDecodeWaves = std::min(
    kMaxSharedBytes / kSharedBytesOf<PortableDecode<Policy<AL_ELEMENT, AttentionParams, kDecode>>>,
    4);

}  // namespace aiter_like

#include "kernels/attention/gqa/dispatch.h"
