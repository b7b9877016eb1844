// The arithmetic under every matrix instruction. Sums are fp32, in order of k; hardware rounds a
// little differently.
#pragma once

#include "language.h"
#include "params/common.h"

namespace sim {

inline float value_of(aiter_like::bf16, uint16_t bits) { return from_bf16(bits); }
inline float value_of(aiter_like::fp16, uint16_t bits) { return from_fp16(bits); }
inline float value_of(aiter_like::fp8, uint8_t bits) { return from_e4m3(bits, AL_ARCH == 942); }

// The e-th value in a lane's registers.
template <class X>
float element(const uint32_t* words, int e) {
  constexpr int kBits = 8 * sizeof(X);
  return value_of(X{}, words[e * kBits / 32] >> e * kBits % 32);
}

// c += a b
template <int kM, int kK, int kN>
void multiply_add(const float (&a)[kM][kK], const float (&b)[kK][kN], float (&c)[kM][kN]) {
  for (int m = 0; m < kM; ++m) {
    for (int n = 0; n < kN; n += 8) {
      using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
      Four* const sums = reinterpret_cast<Four*>(&c[m][n]);
      Four low = sums[0], high = sums[1];
      for (int k = 0; k < kK; ++k) {
        low += a[m][k] * *reinterpret_cast<const Four*>(&b[k][n]);
        high += a[m][k] * *reinterpret_cast<const Four*>(&b[k][n + 4]);
      }
      sums[0] = low, sums[1] = high;
    }
  }
}

}  // namespace sim
