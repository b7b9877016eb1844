// The GQA kernels that NVIDIA GPUs run.
// AL_INSTANCES: 0 1 2 3 4
// AL_INSTANCES(sm90): 5 6 7 8 9 10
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
inline constexpr int kPrefillTileRows = AL_HOPPER_KERNELS && AL_VALUE_DIM > 256 ? 64 : kPrefillRows;

// Each block's shared memory comes with 1 KiB for the driver.
constexpr int kDecodeWaves =
    kHasSplitKvWarps ? std::bit_floor(unsigned(most_split_kv_warps(sizeof(OneWarp::Stage))))
                     : (kMaxSharedBytes + 1024) / (kSharedBytesOf<OneWarp> + 1024);

template <class P>
using Decode = SplitKvWarps<DecodeWarp<P, split_kv_bytes_each(kDecodeWaves)>, kDecodeWaves>;

// Widening e2m1 takes so many instructions that a scheduler needs more warps to choose from. On an
// H200, 12 take 0.9 of the time of 8, and 16 are no quicker.
constexpr int kNvfp4Warps = AL_KEY_DIM <= 128 && kMaxSharedBytes > 128 * 1024 ? 12 : kDecodeWaves;
template <class P>
struct Nvfp4Decode {
  static void launch(AttentionParams p, const Stream& stream) {
    if (kNvfp4Warps % p.tiles_per_sm) p.tiles_per_sm /= 2;  // in two rounds of blocks
    SplitKvWarps<DecodeWarp<P, split_kv_bytes_each(kNvfp4Warps)>, kNvfp4Warps>::launch(p, stream);
  }
};

// These widen fp8 values in shared memory. In registers, the widest would spill.
template <class P, int kWarps>
using Portable = PortableGqa<P, kWarps, kPrefillTileRows, WaveMatrix<IfFp8Scores<P, fp16>>,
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
constexpr bool kHasFp8Prefill = kHasFp8Mma || (AL_ARCH == 90 && !AL_HOPPER_KERNELS);

// Masks and biases that come as tensors have rows of their own, so that other calls pay nothing.
// The widest heads have only those.
constexpr Features kAnyDecode = kDecode | kLargeSoftCap | kCustomMask | kBias;
constexpr Features kAnyPrefill = kPrefill | kCustomMask | kBias | kInvariant;
constexpr bool kHasFp8Decode = kHasSplitKvWarps && kNativeFp8,
               kHasPlainPrefill = AL_VALUE_DIM <= 256;

// clang-format off
using GqaKernels = KernelTable<AL_ELEMENT, AttentionParams, kRagged | kWindow | kSoftCap | kNarrowHeads, 0,
     Row<1,  Decode,          kDecode | kLargeSoftCap | k16BitRows, kHasSplitKvWarps>,
     Row<1,  Decode,          kDecode | kLargeSoftCap | kNativeFp8 | kFp8Queries, kHasFp8Decode>,
     Row<2,  Decode,          kAnyDecode | k16BitRows, kHasSplitKvWarps>,
     Row<2,  Decode,          kAnyDecode | kNativeFp8 | kFp8Queries, kHasFp8Decode>,
     Row<2,  Decode,          kAnyDecode | kE5M2Rows | kFp8Queries, kHasSplitKvWarps>,
     Row<3,  Nvfp4Decode,     kDecode | kNvfp4Rows, kHasFp8Decode>,
     Row<3,  Decode,          kDecode | kNativeFp8 | kRowScales, kHasFp8Decode, kRowScales>,
     Row<3,  PortableDecode,  kDecode | kAnyGqaOption>,
#if AL_HOPPER_KERNELS
     Row<5,  Sm90PrefillOrNarrower, kPrefill | k16BitRows, kHasPlainPrefill>,
     Row<6,  Sm90Prefill,     kPrefill | kNativeFp8, kHasPlainPrefill>,
     Row<7,  Sm90Prefill,     kPrefill | kNativeFp8 | kFp8Queries, kHasPlainPrefill>,
     Row<8,  Sm90Prefill,     kAnyPrefill | k16BitRows>,
     Row<9,  Sm90Prefill,     kAnyPrefill | kNativeFp8 | kE5M2Rows | kNvfp4Rows>,
     Row<10, Sm90Prefill,     kAnyPrefill | kNativeFp8 | kFp8Queries>,
#endif
  Fp8Row<4,  PortablePrefill, kPrefill | kFp8GqaOptions | kInvariant, kHasFp8Prefill>,
     Row<4,  PortablePrefill, kPrefill | kAnyGqaOption | kInvariant>>;
// clang-format on

}  // namespace aiter_like

#include "kernels/attention/gqa/dispatch.h"
