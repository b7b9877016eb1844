// Stands in for the HIP runtime's allocation, of the one kind of memory that peers may share.
#pragma once

#include <cstdlib>

#include "hip/hip_runtime.h"

enum UncachedOnly { hipDeviceMallocUncached };

inline hipError_t hipExtMallocWithFlags(void** memory, size_t bytes, UncachedOnly) {
  return *memory = std::malloc(bytes), hipSuccess;
}

inline hipError_t hipFree(void* memory) { return std::free(memory), hipSuccess; }
