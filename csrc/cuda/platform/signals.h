// Signals between blocks and between GPUs, on NVIDIA. hip/platform/signals.h is the twin.
#pragma once

#include <ptx/hopper.h>
#include <ptx/signals.h>

#include "platform.h"

namespace aiter_like {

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

}  // namespace aiter_like
