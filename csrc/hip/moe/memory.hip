// Memory that kernels on several GPUs use at once. ops/moe/peers.py gives these two functions to
// torch as an allocator, and torch calls them with the GPU current.
//
// hipMalloc's memory is coarse-grained: it is coherent only at a kernel's ends, and system-scope
// atomics on it act at device scope. A rank could miss a signal, or read stale rows from its L2.
#include <hip/hip_runtime_api.h>

#pragma GCC visibility push(default)

extern "C" void* allocate_peer_memory(size_t bytes, int /*device*/, void* /*stream*/) {
  void* memory;
  const hipError_t status = hipExtMallocWithFlags(&memory, bytes, hipDeviceMallocUncached);
  if (status == hipSuccess) return memory;
  (void)hipGetLastError();  // torch would raise it later, at some other call
  return nullptr;
}

extern "C" void free_peer_memory(void* memory, size_t, int /*device*/, void* /*stream*/) {
  (void)hipFree(memory);
}

#pragma GCC visibility pop
