// Single words and runs of them: copies, a prefetch, and instructions under a predicate.
#pragma once

#include <ptx/hopper.h>

namespace aiter_like::ptx {

AL_DEVICE void copy_4_async(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// The same, or a zero unless the word `exists`.
AL_DEVICE void copy_4_async(uint32_t to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global.L2::128B [%0], [%1], 4, p; "
      "}" ::"r"(to),
      "l"(from), "r"(uint32_t{exists})
      : "memory");
}

// Zeros take the place of what follows the first `bytes`, which is not read.
AL_DEVICE void copy_up_to_16_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

// Keeps what is computed from the value from being hoisted out of a loop, and so into registers.
AL_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Both are multiples of 16.
AL_DEVICE void prefetch_run_to_l2(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Behind a branch, ptxas would put off computing `value` too.
AL_DEVICE void store_if(float* to, float value, bool condition) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(to),
               "f"(value), "r"(uint32_t{condition})
               : "memory");
}

// sum += relu(x) * weight, keeping a NaN in x. Registers are written half as often as with a
// maximum, and a wgmma in flight competes for that.
AL_DEVICE void add_unless_negative(float& sum, float x, float weight) {
  asm("{ .reg .pred p; setp.gtu.f32 p, %1, 0f00000000; @p fma.rn.f32 %0, %1, %2, %0; }"
      : "+f"(sum)
      : "f"(x), "f"(weight));
}

}  // namespace aiter_like::ptx
