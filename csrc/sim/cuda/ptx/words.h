// Models cuda/ptx/words.h. A copy lands at once.
#pragma once

#include <ptx/hopper.h>

namespace aiter_like::ptx {

inline void copy_4_async(uint32_t to, const void* from) {
  if ((to | reinterpret_cast<uintptr_t>(from)) % 4) sim::fail("a cp.async is misaligned");
  std::memcpy(sim::here.shared + to, from, 4);
}

inline void copy_4_async(uint32_t to, const void* from, bool exists) {
  static constexpr uint32_t kZero = 0;
  copy_4_async(to, exists ? from : &kZero);
}

inline void copy_up_to_16_async(uint32_t to, const void* from, int bytes) {
  copy_16_async(to, from, bytes > 0);
  pending_copies().back().bytes = bytes;
}

inline uint32_t opaque(uint32_t value) { return value; }

inline void prefetch_run_to_l2(const void* from, uint32_t bytes) {
  if ((bytes | reinterpret_cast<uintptr_t>(from)) % 16) sim::fail("a bulk prefetch is misaligned");
}

inline void store_if(float* to, float value, bool condition) {
  if (condition) *to = value;
}

inline void add_unless_negative(float& sum, float x, float weight) {
  if (!(x <= 0)) sum = std::fma(x, weight, sum);
}

}  // namespace aiter_like::ptx
