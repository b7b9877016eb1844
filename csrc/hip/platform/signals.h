// Signals between blocks and between GPUs, on AMD. cuda/platform/signals.h is the twin.
#pragma once

#include "platform.h"

namespace aiter_like {

// At system scope, which is that of these builtins: the other side may be another GPU.
AL_DEVICE void store_release(uint64_t* word, uint64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
AL_DEVICE uint64_t load_acquire(const uint64_t* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}
AL_DEVICE uint64_t load_relaxed(const uint64_t* word) {
  return __atomic_load_n(word, __ATOMIC_RELAXED);
}

// Counts up, with release and acquire. Returns the count before. Each chiplet has its own L2, so
// the release is at system scope too: a later one by another block could not write this L2 back.
AL_DEVICE uint32_t fetch_increment(uint32_t* counter) {
  return __atomic_fetch_add(counter, 1, __ATOMIC_ACQ_REL);
}

// A hint that `address` will soon be read. CDNA has no instruction for it.
AL_DEVICE void expect_read(const void*) {}

}  // namespace aiter_like
