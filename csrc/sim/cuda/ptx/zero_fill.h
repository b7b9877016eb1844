// Models cuda/ptx/zero_fill.h.
#pragma once

#include <ptx/words.h>

namespace aiter_like::ptx {

inline void copy_4_async(uint32_t to, const void* from, bool exists) {
  static constexpr uint32_t kZero = 0;
  copy_4_async(to, exists ? from : &kZero);
}

}  // namespace aiter_like::ptx
