// Models cuda/ptx/matrix.h, with the fragment layouts of the PTX manual.
#pragma once

#include "kernels/common/basics.h"
#include "matrices.h"

namespace aiter_like::ptx {

inline uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - sim::here.shared;
}

inline const void* in_global_memory(const void* pointer) { return pointer; }

inline Array<uint32_t, 4>& shared_words(uint32_t address) {
  if (address % 16) sim::fail("16 bytes of shared memory are misaligned");
  return *reinterpret_cast<Array<uint32_t, 4>*>(sim::here.shared + address);
}

inline Array<uint32_t, 4> load_shared(uint32_t address) { return shared_words(address); }
inline void store_shared(uint32_t address, const Array<uint32_t, 4>& r) {
  shared_words(address) = r;
}

struct MatrixMove {
  uint32_t row;
  Array<uint32_t, 4> words;

  uint16_t* values() const {
    if (row % 16) sim::fail("a matrix row in shared memory is not aligned to 16 bytes");
    return reinterpret_cast<uint16_t*>(sim::here.shared + row);
  }
};

template <bool kTransposed>
Array<uint32_t, 4> load_matrices(uint32_t row) {
  MatrixMove mine{row};
  sim::wave_instruction("ldmatrix", mine, [](MatrixMove* const* lanes) {
    for (int l = 0; l < 32; ++l) {
      for (int tile = 0; tile < 4; ++tile) {
        const auto at = [&](int r, int c) -> uint32_t {
          return lanes[8 * tile + (kTransposed ? c : r)]->values()[kTransposed ? r : c];
        };
        lanes[l]->words[tile] = at(l / 4, l % 4 * 2) | at(l / 4, l % 4 * 2 + 1) << 16;
      }
    }
  });
  return mine.words;
}

inline Array<uint32_t, 4> ldmatrix(uint32_t row) { return load_matrices<false>(row); }
inline Array<uint32_t, 4> ldmatrix_transposed(uint32_t row) { return load_matrices<true>(row); }

// Copies lane l's part of a left operand: 16 rows of 32 bytes.
template <class X, int kTerms>
void place_left_operand(float (&a)[16][kTerms], int l, const uint32_t* words) {
  constexpr int kRun = 4 / sizeof(X);
  for (int e = 0; e < 4 * kRun; ++e) {
    const int word = e / kRun;
    a[l / 4 + word % 2 * 8][(word / 2 * 4 + l % 4) * kRun + e % kRun] = sim::element<X>(words, e);
  }
}

// Adds a b to the accumulators `rows[2]` of the 32 lanes.
template <int kTerms, int kN, class Lane>
void accumulate(Lane* const* lanes, const float (&a)[16][kTerms], const float (&b)[kTerms][kN]) {
  float product[16][kN] = {};
  sim::multiply_add(a, b, product);
  for (int l = 0; l < 32; ++l) {
    for (int r = 0; r < 2; ++r) {
      for (int i = 0; i < kN / 4; ++i) {
        lanes[l]->rows[r][i] += product[l / 4 + 8 * r][i / 2 * 8 + l % 4 * 2 + i % 2];
      }
    }
  }
}

template <class X>
void mma(X, float* upper, float* lower, const Array<uint32_t, 4>& a, uint32_t b0, uint32_t b1) {
  if (sizeof(X) == 1 && AL_ARCH < 89) sim::fail("this GPU has no fp8 mma.sync");
  struct Lane {
    float* rows[2];
    const uint32_t* a;
    uint32_t b[2];
  } mine{{upper, lower}, a.item, {b0, b1}};
  sim::wave_instruction("mma.sync", mine, [](Lane* const* lanes) {
    constexpr int kRun = 4 / sizeof(X);
    float left[16][8 * kRun], right[8 * kRun][8];
    for (int l = 0; l < 32; ++l) {
      place_left_operand<X>(left, l, lanes[l]->a);
      for (int e = 0; e < 2 * kRun; ++e) {
        right[(e / kRun * 4 + l % 4) * kRun + e % kRun][l / 4] = sim::element<X>(lanes[l]->b, e);
      }
    }
    accumulate(lanes, left, right);
  });
}

inline Array<uint32_t, 2> spread_bytes(uint32_t word) {
  return {(word & 0xFF) << 8 | (word & 0xFF00) << 16, (word >> 8 & 0xFF00) | (word & 0xFF000000)};
}

inline uint32_t swap_middle_bytes(uint32_t word) {
  return (word & 0xFF0000FF) | (word >> 8 & 0xFF00) | (word << 8 & 0xFF0000);
}

}  // namespace aiter_like::ptx
