// Memory that kernels on several GPUs use at once. ops/moe/peers.py gives these two functions to
// torch as an allocator, and torch calls them with the GPU current.
//
// System-scope atomics hold on ordinary memory, and this kind can always be shared by CUDA IPC.
#include <cuda_runtime_api.h>

#pragma GCC visibility push(default)

extern "C" void* allocate_peer_memory(size_t bytes, int /*device*/, void* /*stream*/) {
  void* memory;
  return cudaMalloc(&memory, bytes) == cudaSuccess ? memory : nullptr;
}

extern "C" void free_peer_memory(void* memory, size_t, int /*device*/, void* /*stream*/) {
  cudaFree(memory);
}

#pragma GCC visibility pop
