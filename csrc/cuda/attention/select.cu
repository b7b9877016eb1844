// The GQA kernels that NVIDIA GPUs run.
// AL_INSTANCES: 0 1 2 3
// AL_INSTANCES(sm90): 4 5 6
#include <bit>

#include "attention/decode_warp.h"
#include "attention/split_kv_warps.h"
#include "kernels/attention/common/kernel_table.h"
#if AL_HOPPER_KERNELS
#include "attention/sm90/prefill.h"
#endif

namespace aiter_like {

template <Features kHas>
using GqaPolicy = Policy<AL_ELEMENT, AttentionParams, kHas>;
using OneWarp = PortableGqa<GqaPolicy<kDecode | kAnyGqaOption>, 1>;

// The widest values leave a lane no registers for sharing a tile.
constexpr bool kHasSplitKvWarps = AL_VALUE_DIM <= 256;
inline constexpr int kPrefillTileRows = kPrefillRows;

// Each block's shared memory comes with 1 KiB for the driver.
constexpr int kDecodeWaves =
    kHasSplitKvWarps ? std::bit_floor(unsigned(most_split_kv_warps(sizeof(OneWarp::Stage))))
                     : (kMaxSharedBytes + 1024) / (kSharedBytesOf<OneWarp> + 1024);

template <class P>
using Decode = SplitKvWarps<DecodeWarp<P, split_kv_bytes_each(kDecodeWaves)>, kDecodeWaves>;

// These widen fp8 values in shared memory. In registers, the widest would spill.
template <class P, int kWarps>
using Portable = PortableGqa<P, kWarps, kPrefillRows, WaveMatrix<IfFp8Scores<P, fp16>>,
                             WaveMatrix<IfFp8Scores<P, fp8>>>;
template <class P>
using PortableDecode = std::conditional_t<
    kHasSplitKvWarps,
    SplitKvWarps<PortableWarp<P>, most_split_kv_warps(kSharedBytesOf<PortableGqa<P, 1>>)>,
    Portable<P, 1>>;
template <class P>
using PortablePrefill = Portable<P, 8>;

// Where fp8 mma.sync is emulated, each of prefill's waves would widen the same keys. Hopper's
// portable build has the row all the same, so that an H100 can test it.
constexpr bool kHasFp8Decode = kNativeFp8 && !AL_HOPPER_KERNELS && AL_VALUE_DIM <= 128;
constexpr bool kHasFp8Prefill = kHasFp8Mma || (AL_ARCH == 90 && !AL_HOPPER_KERNELS);

// clang-format off
using GqaKernels = KernelTable<AL_ELEMENT, AttentionParams, kRagged | kWindow | kSoftCap, 0,
     Row<1, Decode,          kDecode  | kLargeSoftCap | k16BitRows, kHasSplitKvWarps>,
     Row<1, Decode,          kDecode  | kLargeSoftCap | kNativeFp8 | kFp8Queries, kHasSplitKvWarps && kNativeFp8>,
  Fp8Row<2, PortableDecode,  kDecode  | kFp8GqaOptions, kHasFp8Decode>,
     Row<2, PortableDecode,  kDecode  | kAnyGqaOption>,
#if AL_HOPPER_KERNELS
     Row<4, Sm90Prefill,     kPrefill | k16BitRows, AL_KEY_DIM <= 256>,
     Row<5, Sm90Prefill,     kPrefill | kNativeFp8, AL_KEY_DIM <= 256>,
     Row<6, Sm90Prefill,     kPrefill | kNativeFp8 | kFp8Queries, AL_KEY_DIM <= 256>,
#endif
  Fp8Row<3, PortablePrefill, kPrefill | kFp8GqaOptions | kInvariant, kHasFp8Prefill>,
     Row<3, PortablePrefill, kPrefill | kAnyGqaOption | kInvariant>>;
// clang-format on

}  // namespace aiter_like

#include "kernels/attention/gqa/dispatch.h"
