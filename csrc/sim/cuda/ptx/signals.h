// Models cuda/ptx/signals.h with real atomics, since the memory may be shared with another process.
#pragma once

#include "kernels/common/basics.h"

namespace aiter_like::ptx {

inline void st_release_sys(uint64_t* address, uint64_t value) {
  __atomic_store_n(address, value, __ATOMIC_RELEASE);
}

inline uint64_t ld_acquire_sys(const uint64_t* address) {
  return __atomic_load_n(address, __ATOMIC_ACQUIRE);
}

inline uint64_t ld_relaxed_sys(const uint64_t* address) {
  return __atomic_load_n(address, __ATOMIC_RELAXED);
}

inline uint32_t atom_add_acq_rel_gpu(uint32_t* address, uint32_t value) {
  return __atomic_fetch_add(address, value, __ATOMIC_ACQ_REL);
}

}  // namespace aiter_like::ptx
