#include "host/runtime.h"

#include "platform.h"

namespace aiter_like::runtime {

int current_device() {
  int device;
  check_status(cudaGetDevice(&device), "find the current GPU");
  return device;
}

void set_device(int device) { check_status(cudaSetDevice(device), "select the GPU"); }

int compute_units(int device) {
  int count;
  check_status(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device),
               "count the GPU's multiprocessors");
  return count;
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_status(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status),
               "ask about capture");
  return status != cudaStreamCaptureStatusNone;
}

void* map_host_memory(void* memory, size_t bytes) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check_status(cudaThreadExchangeStreamCaptureMode(&mode), "relax graph capture");
  cudaPointerAttributes known;
  cudaError_t status = cudaPointerGetAttributes(&known, memory);
  if (status == cudaSuccess && known.type == cudaMemoryTypeUnregistered) {
    status = cudaHostRegister(memory, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
  }
  void* mapped = nullptr;
  if (status == cudaSuccess) status = cudaHostGetDevicePointer(&mapped, memory, 0);
  check_status(cudaThreadExchangeStreamCaptureMode(&mode), "restore graph capture");
  check_status(status, "map the fault word");
  return mapped;
}

}  // namespace aiter_like::runtime
