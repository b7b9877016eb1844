// Models hip/mfma.h, with the lane layouts of AMD's Matrix Instruction Calculator. For lane l, a
// tile of N x N and E values a lane:  a[e] = A[l % N][E (l / N) + e],  b[e] = B[E (l / N) + e][l %
// N], c[r] = C[8 (r / 4) + 4 (l / N) + r % 4][l % N].
#pragma once

#include "kernels/common/basics.h"
#include "matrices.h"

namespace aiter_like::amdgcn {

template <class X, int kWords, int kSums>
Floats<kSums> mfma(X, const Array<uint32_t, kWords>& a, const Array<uint32_t, kWords>& b,
                   Floats<kSums> c) {
  struct Lane {
    const uint32_t *a, *b;
    float* c;
  } mine{a.item, b.item, c.item};
  sim::wave_instruction("MFMA", mine, [](Lane* const* lanes) {
    constexpr int kE = 4 / sizeof(X) * kWords, kN = kSums == 4 ? 16 : 32, kDepth = 64 / kN * kE;
    float left[kN][kDepth], right[kDepth][kN], sums[kN][kN];
    const auto sum = [&](int l, int r) -> float& {
      return sums[8 * (r / 4) + 4 * (l / kN) + r % 4][l % kN];
    };
    for (int l = 0; l < 64; ++l) {
      for (int e = 0; e < kE; ++e) {
        left[l % kN][kE * (l / kN) + e] = sim::element<X>(lanes[l]->a, e);
        right[kE * (l / kN) + e][l % kN] = sim::element<X>(lanes[l]->b, e);
      }
      for (int r = 0; r < kSums; ++r) sum(l, r) = lanes[l]->c[r];
    }
    sim::multiply_add(left, right, sums);
    for (int l = 0; l < 64; ++l) {
      for (int r = 0; r < kSums; ++r) lanes[l]->c[r] = sum(l, r);
    }
  });
  return c;
}

template <class X>
Array<uint32_t, 2> read_transposed(const X* shared) {
  constexpr int kN = 8 / sizeof(X);
  if (reinterpret_cast<uintptr_t>(shared) % 8) sim::fail("a transposing read is not aligned");
  struct Lane {
    const X* named;
    X received[kN];
  } mine{shared, {}};
  sim::wave_instruction("transposing read", mine, [](Lane* const* lanes) {
    for (int l = 0; l < 64; ++l) {
      for (int e = 0; e < kN; ++e) {
        lanes[l]->received[e] = lanes[l / 16 * 16 + (16 * e + l % 16) / kN]->named[l % kN];
      }
    }
  });
  return bit_cast<Array<uint32_t, 2>>(mine.received);
}

}  // namespace aiter_like::amdgcn
