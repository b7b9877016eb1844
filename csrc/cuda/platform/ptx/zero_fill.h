// The copy of one word that may write zero instead.
#pragma once

#include <ptx/words.h>

namespace aiter_like::ptx {

AL_DEVICE void copy_4_async(uint32_t to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global.L2::128B [%0], [%1], 4, p; "
      "}" ::"r"(to),
      "l"(from), "r"(uint32_t{exists})
      : "memory");
}

}  // namespace aiter_like::ptx
