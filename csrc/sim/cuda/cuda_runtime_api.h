// Stands in for the CUDA runtime's allocation.
#pragma once

#include <cstdlib>

#include "cuda_runtime.h"

inline cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return *memory = std::malloc(bytes), cudaSuccess;
}

inline cudaError_t cudaFree(void* memory) { return std::free(memory), cudaSuccess; }
