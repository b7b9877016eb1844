// Copies of 16 bytes to shared memory that are in flight while a block computes, with cp.async.
// hip/platform/copies.h is its twin.
#pragma once

#include <ptx/hopper.h>

#include "platform.h"

namespace aiter_like {

// A ring that has `ahead` tiles in flight.
constexpr int stages_for(int ahead) { return ahead + 1; }

// A row to copy, or with a null address zeros.
struct CopySource {
  const char* bytes;

  static AL_DEVICE CopySource of(const char* address) { return {address}; }
};

// One thread's copies of one tile.
template <int kCount, bool kIsReadOnce>
struct Copies {
  AL_DEVICE void start(int, void* to, CopySource row, int offset) {
    ptx::copy_16_async<kIsReadOnce>(ptx::shared_address(to), row.bytes + offset, row.bytes);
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
