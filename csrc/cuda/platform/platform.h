// NVIDIA's side of the vocabulary that portable kernels are written in. hip/platform/platform.h is
// its twin. AL_ARCH is the compute capability times ten.
#pragma once

#include <cuda_runtime.h>
#include <ptx/core.h>

#include "host/runtime.h"
#include "kernels/common/basics.h"

namespace aiter_like {

constexpr int kWaveSize = 32;
constexpr int kMaxSharedBytes = AL_SHARED_KIB * 1024;
// The fp8 format that the hardware converts, if any.
constexpr DType kNativeE4M3 = AL_ARCH >= 89 ? DType::kE4M3 : DType::kOther;
constexpr bool kPacksE5M2 = AL_ARCH >= 89;

// ---- Lanes. Every lane of the wave must reach a cross-lane operation together.

using LaneMask = uint32_t;
constexpr LaneMask kAllLanes = ~LaneMask{0};

AL_DEVICE int lane_id() { return threadIdx.x % kWaveSize; }
AL_DEVICE int wave_id() { return threadIdx.x / kWaveSize; }

// Both order shared and global memory among the threads that they join.
AL_DEVICE void sync_block() { __syncthreads(); }
AL_DEVICE void sync_wave() { __syncwarp(); }

template <class T>
AL_DEVICE T shuffle(const T& value, int source_lane) {
  return move_words(value, [=](uint32_t w) { return __shfl_sync(kAllLanes, w, source_lane); });
}

template <int kMask, class T>
AL_DEVICE T shuffle_xor(const T& value) {
  return move_words(value, [](uint32_t w) { return __shfl_xor_sync(kAllLanes, w, kMask); });
}

AL_DEVICE uint32_t wave_total(uint32_t count) { return __reduce_add_sync(kAllLanes, count); }
AL_DEVICE uint32_t wave_max(uint32_t word) { return __reduce_max_sync(kAllLanes, word); }

// Tells the compiler that every lane holds the same value.
AL_DEVICE int uniform(int value) { return shuffle(value, 0); }

AL_DEVICE LaneMask ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
AL_DEVICE int count_lanes(LaneMask mask) { return __popc(mask); }
AL_DEVICE int first_lane(LaneMask mask) { return __ffs(mask) - 1; }

// ---- Arithmetic, good to about two units in the last place.

AL_DEVICE float fast_rsqrt(float x) { return ptx::rsqrt(x); }
AL_DEVICE float fast_reciprocal(float x) { return ptx::rcp(x); }
AL_DEVICE float fast_exp2(float x) { return ptx::ex2(x); }
AL_DEVICE float fast_log2(float x) { return ptx::lg2(x); }

// ---- Conversions. The first value is in the low bits.

AL_DEVICE uint32_t pack_pair(bf16, float low, float high) { return ptx::cvt_bf16x2(low, high); }
AL_DEVICE uint32_t pack_pair(fp16, float low, float high) { return ptx::cvt_f16x2(low, high); }

AL_DEVICE Floats<2> unpack_pair(bf16, uint32_t pair) {
  return {bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xFFFF0000)};
}

AL_DEVICE Floats<2> unpack_pair(fp16, uint32_t pair) {
  return {ptx::cvt_f32_f16(uint16_t(pair)), ptx::cvt_f32_f16(uint16_t(pair >> 16))};
}

AL_DEVICE uint32_t pack_native_e4m3(const Floats<4>& x) {
  if constexpr (kNativeE4M3 == DType::kOther)
    __builtin_unreachable();
  else
    return ptx::cvt_e4m3x2(x[0], x[1]) | uint32_t{ptx::cvt_e4m3x2(x[2], x[3])} << 16;
}

AL_DEVICE uint32_t pack_native_e5m2(const Floats<4>& x) {
  return ptx::cvt_e5m2x2(x[0], x[1]) | uint32_t{ptx::cvt_e5m2x2(x[2], x[3])} << 16;
}

AL_DEVICE Floats<4> unpack_native_e4m3(uint32_t quantized) {
  if constexpr (kNativeE4M3 == DType::kOther) {
    __builtin_unreachable();
  } else {
    const Array<uint32_t, 2> pairs = ptx::cvt_f16x2_e4m3x2(quantized);
    const Floats<2> low = unpack_pair(fp16{}, pairs[0]), high = unpack_pair(fp16{}, pairs[1]);
    return {low[0], low[1], high[0], high[1]};
  }
}

// ---- Signals between blocks and between GPUs.

// At system scope: the other side may be another GPU.
AL_DEVICE void store_release(uint64_t* word, uint64_t value) { ptx::st_release_sys(word, value); }
AL_DEVICE uint64_t load_acquire(const uint64_t* word) { return ptx::ld_acquire_sys(word); }
AL_DEVICE uint64_t load_relaxed(const uint64_t* word) { return ptx::ld_relaxed_sys(word); }

// Counts up, with release and acquire among this GPU's blocks. Returns the count before.
AL_DEVICE uint32_t fetch_increment(uint32_t* counter) {
  return ptx::atom_add_acq_rel_gpu(counter, 1);
}

// A hint that `address` will soon be read.
AL_DEVICE void expect_read(const void* address) { ptx::prefetch_to_l2(address); }

// ---- Time.

AL_DEVICE uint64_t clock_ns() { return ptx::global_timer_ns(); }
AL_DEVICE void pause_briefly() { __nanosleep(64); }  // for the body of a spin loop

// ---- Launching.

inline void check_status(cudaError_t status, const char* action) {
  if (status != cudaSuccess) runtime::fail(action, cudaGetErrorString(status));
}

// With programmatic dependent launch a kernel is set up while the one before it still runs. It
// waits here until that one has finished, and only then lets its own successor in. So if the kernel
// before is one of ours, what came before that may be read ahead of this call.
AL_DEVICE void wait_for_prior_grid() {
  if constexpr (AL_ARCH >= 90) {
    ptx::griddep_wait();
    ptx::griddep_launch_dependents();
  }
}

// kSharedBytes is in the name for the resource report, which cannot see dynamic shared memory.
template <class Kernel, int kSharedBytes, class Params>
__global__ void __launch_bounds__(Kernel::kThreads, kMinBlocksOf<Kernel>)
    entry(const __grid_constant__ Params params) {
  if constexpr (!requires { Kernel::kStartsEarly; }) wait_for_prior_grid();
  run_kernel<Kernel>(params, ptx::dynamic_shared_memory());
}

template <class Kernel, class Params>
void launch_kernel(Grid grid, const Params& params, const Stream& stream) {
  constexpr int kSharedBytes = kSharedBytesOf<Kernel>;
  static_assert(kSharedBytes <= kMaxSharedBytes);
  if (grid.x == 0 || grid.y == 0) return;
  const auto function = entry<Kernel, kSharedBytes, Params>;
  if constexpr (kSharedBytes > 48 * 1024) {
    static bool reserved[runtime::kMaxDevices];
    if (!__atomic_load_n(&reserved[stream.device], __ATOMIC_ACQUIRE)) {
      check_status(
          cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
          "reserve shared memory");
      __atomic_store_n(&reserved[stream.device], true, __ATOMIC_RELEASE);
    }
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      .gridDim = dim3(grid.x, grid.y),
      .blockDim = dim3(grid.threads ? grid.threads : Kernel::kThreads),
      .dynamicSmemBytes = kSharedBytes,
      .stream = static_cast<cudaStream_t>(stream.handle),
      .attrs = &overlap,
      .numAttrs = AL_ARCH >= 90 && stream.overlap_launch,
  };
  check_status(cudaLaunchKernelEx(&config, function, params), "launch a kernel");
}

}  // namespace aiter_like
