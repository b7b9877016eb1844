// Copies of data that is read only once.
#pragma once

#include <ptx/hopper.h>

namespace aiter_like::ptx {

// As copy_16_async, but L2 fetches 256 bytes at a time. There is no eviction hint: with one, ptxas
// 13.0 emits an illegal instruction if it finds a uniform term in the shared address.
AL_DEVICE void stream_16_async(uint32_t to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; "
      "}" ::"r"(to),
      "l"(from), "r"(uint32_t{exists})
      : "memory");
}

}  // namespace aiter_like::ptx
