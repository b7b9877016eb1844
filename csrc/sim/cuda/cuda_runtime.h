// Stands in for the CUDA runtime and the warp intrinsics: one device, whose memory is the host's.
#pragma once

#include "language.h"

#define __grid_constant__

// ---- Device side. Masks are ignored: the platform header only ever names whole warps.

inline void __syncwarp() { sim::sync_wave(); }
inline uint32_t __ballot_sync(uint32_t, bool vote) { return sim::ballot(vote); }
inline void __nanosleep(unsigned) { sim::yield(); }

inline uint32_t __shfl_sync(uint32_t, uint32_t word, int lane) {
  return sim::read_lane("shuffle", word, lane);
}

inline uint32_t __shfl_xor_sync(uint32_t, uint32_t word, int mask) {
  return sim::read_lane("shuffle", word, threadIdx.x ^ mask);
}

inline uint32_t __reduce_add_sync(uint32_t all, uint32_t word) {
  for (int mask = 1; mask < 32; mask *= 2) word += __shfl_xor_sync(all, word, mask);
  return word;
}

inline uint32_t __reduce_max_sync(uint32_t all, uint32_t word) {
  for (int mask = 1; mask < 32; mask *= 2) word = max(word, __shfl_xor_sync(all, word, mask));
  return word;
}

// ---- Host side.

enum cudaError_t { cudaSuccess };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum {
  cudaDevAttrMultiProcessorCount,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaHostRegisterMapped,
  cudaHostRegisterPortable,
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaMemoryTypeUnregistered,
};
using cudaStream_t = void*;

struct cudaPointerAttributes {
  int type = cudaMemoryTypeUnregistered;
};

struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaStreamIsCapturing(void*, void*) { return cudaSuccess; }
inline cudaError_t cudaThreadExchangeStreamCaptureMode(void*) { return cudaSuccess; }
inline cudaError_t cudaPointerGetAttributes(void*, void*) { return cudaSuccess; }
inline cudaError_t cudaHostRegister(void*, size_t, unsigned) { return cudaSuccess; }
inline cudaError_t cudaFuncSetAttribute(auto, int, int) { return cudaSuccess; }

inline cudaError_t cudaDeviceGetAttribute(int* compute_units, int, int) {
  return *compute_units = sim::kComputeUnits, cudaSuccess;
}

inline cudaError_t cudaHostGetDevicePointer(void** mapped, void* memory, unsigned) {
  return *mapped = memory, cudaSuccess;
}

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  sim::launch(config->gridDim, config->blockDim, config->dynamicSmemBytes, 32,
              [&] { kernel(params); });
  return cudaSuccess;
}
