// Stands in for the HIP runtime: one device, whose memory is the host's.
#pragma once

#include "hip/amdgcn.h"
#include "language.h"

#define HIP_DYNAMIC_SHARED(type, name) void* const name = sim::here.shared;
#define hipLaunchKernelGGL(kernel, grid, block, shared_bytes, stream, params) \
  sim::launch(grid, block, shared_bytes, 64, [&] { kernel(params); })

enum hipError_t { hipSuccess };
using hipStream_t = void*;
enum hipStreamCaptureStatus { hipStreamCaptureStatusNone };
enum hipStreamCaptureMode { hipStreamCaptureModeRelaxed };
enum { hipDeviceAttributeMultiprocessorCount, hipHostRegisterMapped, hipHostRegisterPortable };

inline const char* hipGetErrorString(hipError_t) { return "no error"; }
inline hipError_t hipGetLastError() { return hipSuccess; }
inline hipError_t hipGetDevice(int* device) { return *device = 0, hipSuccess; }
inline hipError_t hipSetDevice(int) { return hipSuccess; }
inline hipError_t hipStreamIsCapturing(void*, void*) { return hipSuccess; }
inline hipError_t hipThreadExchangeStreamCaptureMode(void*) { return hipSuccess; }
inline hipError_t hipHostRegister(void*, size_t, unsigned) { return hipSuccess; }

inline hipError_t hipDeviceGetAttribute(int* compute_units, int, int) {
  return *compute_units = sim::kComputeUnits, hipSuccess;
}

inline hipError_t hipHostGetDevicePointer(void** mapped, void* memory, unsigned) {
  return *mapped = memory, hipSuccess;
}
