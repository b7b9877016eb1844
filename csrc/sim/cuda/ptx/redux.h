// Models cuda/ptx/redux.h.
#pragma once

#include "language.h"

namespace aiter_like::ptx {

inline uint32_t redux_max(uint32_t word) {
  sim::wave_instruction("redux", word, [](uint32_t* const* lanes) {
    uint32_t largest = 0;
    for (int l = 0; l < 32; ++l) largest = max(largest, *lanes[l]);
    for (int l = 0; l < 32; ++l) *lanes[l] = largest;
  });
  return word;
}

}  // namespace aiter_like::ptx
