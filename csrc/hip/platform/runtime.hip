#include "host/runtime.h"

#include "platform.h"

namespace aiter_like::runtime {

int current_device() {
  int device;
  check_status(hipGetDevice(&device), "find the current GPU");
  return device;
}

void set_device(int device) { check_status(hipSetDevice(device), "select the GPU"); }

int compute_units(int device) {
  int count;
  check_status(hipDeviceGetAttribute(&count, hipDeviceAttributeMultiprocessorCount, device),
               "count the GPU's compute units");
  return count;
}

bool is_capturing(void* stream) {
  hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
  check_status(hipStreamIsCapturing(static_cast<hipStream_t>(stream), &status),
               "ask about capture");
  return status != hipStreamCaptureStatusNone;
}

void* map_host_memory(void* memory, size_t bytes) {
  hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
  check_status(hipThreadExchangeStreamCaptureMode(&mode), "relax graph capture");
  void* mapped = nullptr;
  hipError_t status = hipHostGetDevicePointer(&mapped, memory, 0);
  if (status != hipSuccess) {  // no other module has registered it yet
    (void)hipGetLastError();
    status = hipHostRegister(memory, bytes, hipHostRegisterPortable | hipHostRegisterMapped);
    if (status == hipSuccess) status = hipHostGetDevicePointer(&mapped, memory, 0);
  }
  check_status(hipThreadExchangeStreamCaptureMode(&mode), "restore graph capture");
  check_status(status, "map the fault word");
  return mapped;
}

}  // namespace aiter_like::runtime
