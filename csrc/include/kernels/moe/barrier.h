// The barrier between ranks.
//
// Each rank numbers its barriers with an epoch in its own signal pad, so a captured graph can be
// replayed. At a barrier it releases the epoch into every rank's pad, and acquires every rank's
// from its own. A peer can be one barrier ahead but never two, so two rows of flags are enough.
//
// A rank that gives up writes the failed rank's number into every pad. That word is never cleared:
// all ranks report the same error, and the calls that are already queued fail without waiting.
#pragma once

#include "params/moe.h"

namespace aiter_like {

// A waiting block stays resident, so ranks that share a GPU each take a part of it.
template <class Kernel>
int resident_blocks(const Ranks& ranks, const Stream& stream) {
  const int blocks = stream.compute_units * Kernel::kMinBlocks / ranks.on_this_gpu;
  return blocks > 0 ? blocks : 1;
}

AL_DEVICE SignalPad& signal_pad(const Ranks& ranks, int rank) {
  return *reinterpret_cast<SignalPad*>(ranks.memory[rank]);
}

// Whether all other blocks of the launch have been here. For one thread of each, after a barrier.
AL_DEVICE bool is_last_block(SignalPad& own) {
  if (fetch_increment(&own.blocks_arrived) + 1 < gridDim.x * gridDim.y) return false;
  own.blocks_arrived = 0;
  return true;
}

AL_DEVICE bool wait_for(int peer, const Ranks& ranks, const PeerBarrier& barrier, uint64_t flag) {
  constexpr uint64_t kLate = 1 << 8, kMismatch = 2 << 8, kRankMask = 0xFF;
  const SignalPad& own = signal_pad(ranks, ranks.self);
  const uint64_t start = clock_ns();
  uint64_t failure;
  while (true) {
    failure = load_relaxed(&own.failure);
    const uint64_t theirs = load_acquire(&own.flags[flag >> 32 & 1][peer]);
    if (failure) break;
    if (theirs == flag) return true;
    const bool has_arrived = theirs >> 32 == flag >> 32;
    if (has_arrived || int64_t(clock_ns() - start) > int64_t(barrier.timeout_ns)) {
      failure = (has_arrived ? kMismatch : kLate) | peer;
      AL_NO_UNROLL
      for (int r = 0; r < ranks.count; ++r) store_release(&signal_pad(ranks, r).failure, failure);
      break;
    }
    pause_briefly();
  }
  (failure & kLate ? barrier.late : barrier.mismatch).report(failure & kRankMask);
  return false;
}

// For one whole wave, of any number of blocks. Returns false, and reports, if the barrier failed.
AL_DEVICE bool arrive_and_wait(const Ranks& ranks, const PeerBarrier& barrier, uint32_t epoch) {
  const uint64_t flag = uint64_t{epoch} << 32 | barrier.signature;
  AL_NO_UNROLL
  for (int peer = lane_id(); peer < ranks.count; peer += kWaveSize) {
    store_release(&signal_pad(ranks, peer).flags[epoch & 1][ranks.self], flag);
  }
  sync_wave();
  bool has_passed = true;
  AL_NO_UNROLL
  for (int peer = lane_id(); peer < ranks.count; peer += kWaveSize) {
    has_passed &= wait_for(peer, ranks, barrier, flag);
  }
  return ballot(has_passed) == kAllLanes;
}

}  // namespace aiter_like
