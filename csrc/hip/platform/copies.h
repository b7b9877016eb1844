// Copies of 16, 8 or 4 bytes to LDS that are in flight while a block computes. They wait in
// registers, so one tile is ahead and it needs no stage of its own. cuda/platform/copies.h is its
// twin.
#pragma once

#include "kernels/common/packed.h"

namespace aiter_like {

constexpr int stages_for(int) { return 1; }

constexpr bool kCopiesNeedAlignment = false;  // beyond 4 bytes

// A row to copy, or with a null address zeros. Reading those saves clearing registers and branching
// round each load.
struct CopySource {
  alignas(16) static constexpr char kZeros[512 * sizeof(bf16)] = {};  // the widest head

  const char* bytes;

  static AL_DEVICE CopySource of(const char* address) { return {address ? address : kZeros}; }
};

template <int kCount, bool /*kIsReadOnce*/, int kBytes = 16>
struct Copies {
  Array<Packed<float, kBytes / 4>, kCount> held;

  AL_DEVICE void start(int i, void*, CopySource row, uint32_t offset) {
    // The compiler loses sight of where a shuffled address points, and would use a flat load. That
    // counts as an LDS access too, so the next wait for LDS would wait for memory.
    using One = uint32_t;
    using Two = uint32_t __attribute__((vector_size(8)));
    using Four = uint32_t __attribute__((vector_size(16)));
    using Words = std::conditional_t<kBytes == 4, One, std::conditional_t<kBytes == 8, Two, Four>>;
    struct __attribute__((packed, aligned(4))) Unaligned {
      Words words;
    };
    const auto global = (const Unaligned __attribute__((address_space(1)))*)(row.bytes + offset);
    held[i] = bit_cast<Packed<float, kBytes / 4>>(Words(global->words));
  }

  AL_DEVICE void land(int i, void* to) const { store(static_cast<float*>(to), held[i]); }
};

// Waits for every load. The compiler waits wherever a load may be pending on any path, and loads
// return in order. So a rare branch that ends without this makes the usual one wait for the copies.
AL_DEVICE void wait_for_loads() { __builtin_amdgcn_s_waitcnt(0x0F70); }  // vmcnt(0)

template <int kAhead>
AL_DEVICE void await_copies() {
  static_assert(kAhead == 1);
}

}  // namespace aiter_like
