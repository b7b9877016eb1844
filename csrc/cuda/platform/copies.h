// Copies of 16 or 4 bytes to shared memory that are in flight while a block computes, with
// cp.async. hip/platform/copies.h is its twin.
#pragma once

#include <ptx/words.h>

#include "platform.h"

namespace aiter_like {

// A ring that has `ahead` tiles in flight.
constexpr int stages_for(int ahead) { return ahead + 1; }

constexpr bool kCopiesNeedAlignment = true;  // to their size

// A row to copy, or with a null address zeros.
struct CopySource {
  const char* bytes;

  static AL_DEVICE CopySource of(const char* address) { return {address}; }
};

// One thread's copies of one tile.
template <int kCount, bool kIsReadOnce, int kBytes = 16>
struct Copies {
  AL_DEVICE void start(int i, void* to, CopySource row, int offset) {
    if constexpr (kBytes == 4) return start_unaligned(i, to, row, offset);
    ptx::copy_16_async<kIsReadOnce>(ptx::shared_address(to), row.bytes + offset, row.bytes);
  }

  // For a row that is aligned to only 4 bytes.
  AL_DEVICE void start_unaligned(int, void* to, CopySource row, int offset) {
    AL_UNROLL
    for (int at = 0; at < kBytes; at += 4)
      ptx::copy_4_async(ptx::shared_address(to) + at, row.bytes + offset + at, row.bytes);
  }

  // For each copy of the tile before, ahead of the next `start`.
  AL_DEVICE void land(int, void*) const {}
};

AL_DEVICE void wait_for_loads() {}  // a load's wait is not a wait for the copies here

// Ends a tile, and waits for this thread's copies of all but the last kAhead.
template <int kAhead>
AL_DEVICE void await_copies() {
  ptx::commit_copies();
  ptx::wait_for_copies<kAhead>();
}

}  // namespace aiter_like
