// AMD's side of the vocabulary that portable kernels are written in. cuda/platform/platform.h is
// its twin. AL_ARCH is 942 or 950. There is no inline assembly in this tree: the simulator models
// builtins.
#pragma once

#include <conversions.h>
#include <hip/hip_runtime.h>

#include "host/runtime.h"
#include "kernels/common/basics.h"

namespace aiter_like {

constexpr int kWaveSize = 64;
constexpr int kMaxSharedBytes = AL_SHARED_KIB * 1024;
// The fp8 format that the hardware converts.
constexpr DType kNativeE4M3 = AL_ARCH == 942 ? DType::kE4M3Fnuz : DType::kE4M3;
constexpr bool kPacksE5M2 = false;

// ---- Lanes. Every lane of the wave must reach a cross-lane operation together.

using LaneMask = uint64_t;
constexpr LaneMask kAllLanes = ~LaneMask{0};

AL_DEVICE int lane_id() { return threadIdx.x % kWaveSize; }
AL_DEVICE int wave_id() { return threadIdx.x / kWaveSize; }

// Both order shared and global memory among the threads that they join.
AL_DEVICE void sync_block() { __syncthreads(); }
AL_DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

template <class T>
AL_DEVICE T shuffle(const T& value, int source_lane) {
  return move_words(value, [=](int w) { return __builtin_amdgcn_ds_bpermute(source_lane * 4, w); });
}

template <int kControl>
AL_DEVICE int dpp(int word) {
  return __builtin_amdgcn_update_dpp(0, word, kControl, 0xF, 0xF, true);
}

// Within 16 lanes this is a DPP operand, which costs no trip through the LDS crossbar.
template <int kMask, class T>
AL_DEVICE T shuffle_xor(const T& value) {
  constexpr int kQuadXor1 = 0xB1, kQuadXor2 = 0x4E, kQuadXor3 = 0x1B;
  constexpr int kHalfRowMirror = 0x141, kRowRotate8 = 0x128;
  return move_words(value, [](int w) {
    if constexpr (kMask == 1) return dpp<kQuadXor1>(w);
    if constexpr (kMask == 2) return dpp<kQuadXor2>(w);
    if constexpr (kMask == 4) return dpp<kQuadXor3>(dpp<kHalfRowMirror>(w));
    if constexpr (kMask == 8) return dpp<kRowRotate8>(w);
    if constexpr (kMask < 32) return __builtin_amdgcn_ds_swizzle(w, kMask << 10 | 0x1F);
    return shuffle(w, lane_id() ^ kMask);
  });
}

template <int kMask = kWaveSize / 2>
AL_DEVICE uint32_t wave_total(uint32_t count) {
  if constexpr (kMask > 1) count = wave_total<kMask / 2>(count);
  return count + shuffle_xor<kMask>(count);
}

template <int kMask = kWaveSize / 2>
AL_DEVICE uint32_t wave_max(uint32_t word) {
  if constexpr (kMask > 1) word = wave_max<kMask / 2>(word);
  const uint32_t other = shuffle_xor<kMask>(word);
  return word < other ? other : word;
}

// Tells the compiler that every lane holds the same value, which moves it to a scalar register.
AL_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

AL_DEVICE LaneMask ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
AL_DEVICE int count_lanes(LaneMask mask) { return __builtin_popcountll(mask); }
AL_DEVICE int first_lane(LaneMask mask) { return __builtin_ffsll(mask) - 1; }

// ---- Arithmetic, good to about two units in the last place.

AL_DEVICE float fast_rsqrt(float x) {  // the instruction flushes subnormals
  return x < 0x1p-100f ? __builtin_amdgcn_rsqf(x * 0x1p48f) * 0x1p24f : __builtin_amdgcn_rsqf(x);
}
AL_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
AL_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
AL_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }

// ---- Conversions. The first value is in the low bits.

// Picks four bytes: selectors 0 to 3 name those of `low`, and 4 to 7 those of `high`.
AL_DEVICE uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selectors) {
  return __builtin_amdgcn_perm(high, low, selectors);
}

AL_DEVICE uint32_t upper_halves(uint32_t low, uint32_t high) {
  return permute_bytes(high, low, 0x07060302);
}

// gfx942 has no instruction for this, and the compiler's code spends one on keeping a NaN's bits.
AL_DEVICE uint32_t pack_pair(bf16, float low, float high) {
  if constexpr (AL_ARCH != 942) return amdgcn::round_pair<__bf16>(low, high);
  const auto rounded = [](float x) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    return x != x ? 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1);
  };
  return upper_halves(rounded(low), rounded(high));
}

AL_DEVICE uint32_t pack_pair(fp16, float low, float high) {
  return amdgcn::round_pair<_Float16>(low, high);
}

AL_DEVICE Floats<2> unpack_pair(bf16, uint32_t pair) {
  return {bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xFFFF0000)};
}

AL_DEVICE Floats<2> unpack_pair(fp16, uint32_t pair) {
  const auto halves = bit_cast<Array<_Float16, 2>>(pair);
  return {float(halves[0]), float(halves[1])};
}

// The instruction turns an overflow into NaN, so clamp first, in a way that keeps a real NaN. That
// takes more instructions than the rest, and scaled values seldom need it.
AL_DEVICE uint32_t pack_native_e4m3(Floats<4> x) {
  constexpr float kMax = kNativeE4M3 == DType::kE4M3 ? 448 : 240;
  const float largest = fmaxf(fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fabsf(x[2])), fabsf(x[3]));
  if (!(largest <= kMax)) [[unlikely]] {
    AL_UNROLL
    for (int i = 0; i < 4; ++i) x[i] = fabsf(x[i]) > kMax ? __builtin_copysignf(kMax, x[i]) : x[i];
  }
  const int low = __builtin_amdgcn_cvt_pk_fp8_f32(x[0], x[1], 0, false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(x[2], x[3], low, true);
}

AL_DEVICE uint32_t pack_native_e5m2(const Floats<4>&) { __builtin_unreachable(); }

AL_DEVICE Floats<4> unpack_native_e4m3(uint32_t quantized) {
  const auto low = __builtin_amdgcn_cvt_pk_f32_fp8(quantized, false);
  const auto high = __builtin_amdgcn_cvt_pk_f32_fp8(quantized, true);
  return {low[0], low[1], high[0], high[1]};
}

// ---- Signals between blocks and between GPUs.

// At system scope, which is that of these builtins: the other side may be another GPU.
AL_DEVICE void store_release(uint64_t* word, uint64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
AL_DEVICE uint64_t load_acquire(const uint64_t* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}
AL_DEVICE uint64_t load_relaxed(const uint64_t* word) {
  return __atomic_load_n(word, __ATOMIC_RELAXED);
}

// Counts up, with release and acquire. Returns the count before. Each chiplet has its own L2, so
// the release is at system scope too: a later one by another block could not write this L2 back.
AL_DEVICE uint32_t fetch_increment(uint32_t* counter) {
  return __atomic_fetch_add(counter, 1, __ATOMIC_ACQ_REL);
}

// A hint that `address` will soon be read. CDNA has no instruction for it.
AL_DEVICE void expect_read(const void*) {}

// ---- Time.

AL_DEVICE uint64_t clock_ns() { return __builtin_amdgcn_s_memrealtime() * 10; }  // 100 MHz
AL_DEVICE void pause_briefly() { __builtin_amdgcn_s_sleep(2); }  // for the body of a spin loop

// ---- Launching.

AL_DEVICE void wait_for_prior_grid() {}  // launches do not overlap

inline void check_status(hipError_t status, const char* action) {
  if (status != hipSuccess) runtime::fail(action, hipGetErrorString(status));
}

// HIP's second launch bound counts waves per SIMD, of which a compute unit has four.
template <class Kernel>
constexpr int kMinWavesOf = ceil_div(kMinBlocksOf<Kernel> * Kernel::kThreads, 4 * kWaveSize);

// kSharedBytes is in the name for the resource report, which cannot see dynamic LDS.
template <class Kernel, int kSharedBytes, class Params>
__global__ void __launch_bounds__(Kernel::kThreads, kMinWavesOf<Kernel>)
    entry(const Params params) {
  HIP_DYNAMIC_SHARED(uint4, shared_memory)
  run_kernel<Kernel>(params, shared_memory);
}

template <class Kernel, class Params>
void launch_kernel(Grid grid, const Params& params, const Stream& stream) {
  constexpr int kSharedBytes = kSharedBytesOf<Kernel>;
  static_assert(kSharedBytes <= kMaxSharedBytes);
  if (grid.x == 0 || grid.y == 0) return;
  const int threads = grid.threads ? grid.threads : Kernel::kThreads;
  if (grid.x * threads > UINT32_MAX) runtime::fail("launch a kernel", "it needs over 2^32 threads");
  (void)hipGetLastError();  // the runtime is shared with torch, and may hold an older error
  hipLaunchKernelGGL((entry<Kernel, kSharedBytes, Params>), dim3(grid.x, grid.y), dim3(threads),
                     kSharedBytes, static_cast<hipStream_t>(stream.handle), params);
  check_status(hipGetLastError(), "launch a kernel");
}

}  // namespace aiter_like
