// Models cuda/ptx/hopper.h. A copy lands only when it is waited for, and its target is NaN until
// then. A wgmma completes at once, and fences do nothing: only a GPU can show those missing.
#pragma once

#include <ptx/matrix.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace aiter_like::ptx {

template <int>
void release_registers() {}
template <int>
void claim_registers() {}

inline int named_arrivals[16];

inline void arrive_named(int id, int threads) {
  if (++named_arrivals[id] < threads) return;
  named_arrivals[id] = 0;
  sim::wake(&named_arrivals[id]);
}

template <int kId, int kThreads>
void arrive_named() {
  arrive_named(kId, kThreads);
}

inline void sync_named(int id, int threads) {
  arrive_named(id, threads);
  if (named_arrivals[id] > 0) sim::park_on(&named_arrivals[id], "a named barrier");
}

template <int kId, int kThreads>
void sync_named() {
  sync_named(kId, kThreads);
}

inline bool sync_named_any(int id, int threads, bool vote) {
  static bool pending[16], outcome[16];
  pending[id] = vote || (pending[id] && named_arrivals[id] > 0);
  if (named_arrivals[id] + 1 == threads) outcome[id] = pending[id];
  sync_named(id, threads);
  return outcome[id];
}

struct MBarrier {
  uint16_t count, pending;
  int32_t bytes_due : 31;
  uint32_t phase : 1;

  void settle(int arrivals, int bytes) {
    pending -= arrivals, bytes_due -= bytes;
    if (pending || bytes_due) return;
    pending = count, phase ^= 1;
    sim::wake(this);
  }

  static MBarrier& at(uint32_t address) {
    return *reinterpret_cast<MBarrier*>(sim::here.shared + address);
  }
};

inline void mbarrier_init(uint32_t barrier, int count) {
  MBarrier::at(barrier) = {uint16_t(count), uint16_t(count), 0, 0};
}

inline void mbarrier_arrive(uint32_t barrier, bool condition = true) {
  if (condition) MBarrier::at(barrier).settle(1, 0);
}

inline bool mbarrier_test(uint32_t barrier, uint32_t parity) {
  return MBarrier::at(barrier).phase != parity;
}

inline void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  while (!mbarrier_test(barrier, parity)) sim::park_on(&MBarrier::at(barrier), "an mbarrier");
}

struct PendingCopy {
  uint32_t to;
  const void* from;
  int commits_since;
  int bytes = 16;
};

inline std::vector<PendingCopy>& pending_copies() {
  static std::vector<PendingCopy> of_thread[sim::kMaxThreads];
  return of_thread[threadIdx.x];
}

template <bool kIsReadOnce = false>
void copy_16_async(uint32_t to, const void* from, bool exists) {
  if (!exists) from = nullptr;
  if ((to | reinterpret_cast<uintptr_t>(from)) % 16) sim::fail("a cp.async is misaligned");
  std::memset(sim::here.shared + to, 0xFF, 16);
  pending_copies().push_back({to, from, 0});
}

inline void commit_copies() {
  for (PendingCopy& copy : pending_copies()) ++copy.commits_since;
}

template <int kPending>
void wait_for_copies() {
  std::erase_if(pending_copies(), [](const PendingCopy& copy) {
    static constexpr char kZeros[16] = {};
    if (copy.commits_since <= kPending) return false;
    std::memcpy(sim::here.shared + copy.to, kZeros, 16);
    if (copy.from) std::memcpy(sim::here.shared + copy.to, copy.from, copy.bytes);
    return true;
  });
}

inline void arrive_after_copies(uint32_t barrier) {
  wait_for_copies<-1>();
  mbarrier_arrive(barrier);
}

inline void hold_for_copies(uint32_t) { wait_for_copies<-1>(); }

template <bool kTransposed>
void store_matrices(uint32_t row, const Array<uint32_t, 4>& words) {
  MatrixMove mine{row, words};
  sim::wave_instruction("stmatrix", mine, [](MatrixMove* const* lanes) {
    for (int l = 0; l < 32; ++l) {
      for (int i = 0; i < 8; ++i) {
        const int tile = i / 2, r = l / 4, c = l % 4 * 2 + i % 2;
        lanes[8 * tile + (kTransposed ? c : r)]->values()[kTransposed ? r : c] =
            lanes[l]->words[tile] >> i % 2 * 16;
      }
    }
  });
}

inline void stmatrix(uint32_t row, const Array<uint32_t, 4>& r) { store_matrices<false>(row, r); }
inline void stmatrix_transposed(uint32_t row, const Array<uint32_t, 4>& r) {
  store_matrices<true>(row, r);
}

template <int kColumns>
using Accumulator = Array<Floats<kColumns / 4>, 2>;

inline void fence_async_proxy() {}
inline void pin(auto&) {}
inline void wgmma_begin() {}
inline void wgmma_commit() {}
template <int>
void wgmma_wait() {}

// An element of the matrix that a descriptor names. `along` runs along its rows in shared memory,
// and `across` from row to row. Rows are 128 bytes with the swizzle, and 16 without.
template <class X>
float described(uint64_t descriptor, int across, int along) {
  if (descriptor >> 63) sim::fail("only the 128-byte swizzle is modelled");
  const bool is_swizzled = descriptor >> 62;
  const int row = (is_swizzled ? 128 : 16) / sizeof(X);
  const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3FFF) << 4; };
  uint32_t address = field(0) + along / row * field(16) + across / 8 * field(32) +
                     (across % 8 * row + along % row) * sizeof(X);
  if (is_swizzled) address ^= address >> 3 & 0x70;
  return sim::value_of(X{}, reinterpret_cast<const X*>(sim::here.shared + address)->bits);
}

// How Hopper adds 32 e4m3 products to a sum. Each term is cut off 13 bits below the largest
// exponent among them, where a product's is the sum of its factors', and so is the result.
template <int kN, class Lane>
void accumulate_short(Lane* const* lanes, const float (&a)[16][32], const float (&b)[32][kN]) {
  const auto masked = [](float x, uint32_t bits) {
    return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & bits);
  };
  const auto binade = [&](float x) { return x ? std::max(masked(x, 0x7F800000), 0x1p-6f) : 0; };
  float b_binades[32][kN];
  for (int i = 0; i < 32 * kN; ++i) b_binades[i / kN][i % kN] = binade(b[i / kN][i % kN]);
  for (int m = 0; m < 16; ++m) {
    const auto sum = [&](int n) -> float& {
      return lanes[m % 8 * 4 + n % 8 / 2]->rows[m / 8][n / 8 * 2 + n % 2];
    };
    float top[kN], inverse[kN], exact[kN];
    int steps[kN];
    for (int n = 0; n < kN; ++n)
      top[n] = std::max(masked(exact[n] = sum(n), 0x7F800000), 0x1p-100f);
    for (int k = 0; k < 32; ++k) {
      const float of_a = binade(a[m][k]);
      for (int n = 0; n < kN; ++n) {
        top[n] = std::max(top[n], of_a * b_binades[k][n]), exact[n] += a[m][k] * b[k][n];
      }
    }
    for (int n = 0; n < kN; ++n) inverse[n] = 0x1p13f / top[n];
    const auto in_steps = [&](float x, int n) {
      return int(exact[n] - exact[n] == 0 ? x * inverse[n] : 0);
    };
    for (int n = 0; n < kN; ++n) steps[n] = in_steps(sum(n), n);
    for (int k = 0; k < 32; ++k) {
      for (int n = 0; n < kN; ++n) steps[n] += in_steps(a[m][k] * b[k][n], n);
    }
    for (int n = 0; n < kN; ++n)
      sum(n) = std::isfinite(exact[n]) ? masked(steps[n] / inverse[n], ~0x3FFu) : exact[n];
  }
}

// Each warp of the warpgroup computes its own 16 rows.
template <class X, int kN, bool kByRows, bool kByColumns = false>
void warpgroup_product(Accumulator<kN>& d, const uint32_t* a_words, uint64_t a, uint64_t b) {
  struct Lane {
    float* rows[2];
    const uint32_t* a_words;
    uint64_t a, b;
  } mine{{d[0].item, d[1].item}, a_words, a, b};
  sim::wave_instruction("wgmma", mine, [](Lane* const* lanes) {
    const Lane& first = *lanes[0];
    constexpr int kTerms = 32 / sizeof(X);
    float left[16][kTerms], right[kTerms][kN];
    for (int l = 0; l < 32 && first.a_words; ++l) place_left_operand<X>(left, l, lanes[l]->a_words);
    for (int k = 0; k < kTerms; ++k) {
      for (int m = 0; m < 16 && !first.a_words; ++m) {
        const int row = threadIdx.x / 32 % 4 * 16 + m;
        left[m][k] = kByColumns ? described<X>(first.a, k, row) : described<X>(first.a, row, k);
      }
      for (int n = 0; n < kN; ++n) {
        right[k][n] = kByRows ? described<X>(first.b, k, n) : described<X>(first.b, n, k);
      }
    }
    if constexpr (kTerms == 32) {
      accumulate_short(lanes, left, right);
    } else {
      accumulate(lanes, left, right);
    }
  });
}

template <bool kByRows = false, class X, int kCount, class Left>
void wgmma(X, Array<Floats<kCount>, 2>& d, const Left& a, uint64_t b, bool add = true) {
  if (!add) d = {};
  if constexpr (std::is_integral_v<Left>) {
    warpgroup_product<X, 4 * kCount, kByRows>(d, nullptr, a, b);
  } else {
    warpgroup_product<X, 4 * kCount, kByRows>(d, a.item, 0, b);
  }
}

void wgmma_by_rows(auto x, auto& d, const auto& a, uint64_t b, bool add = true) {
  wgmma<true>(x, d, a, b, add);
}

template <class X, int kCount>
void wgmma_by_columns(X, Array<Floats<kCount>, 2>& d, uint64_t a, uint64_t b, bool add = true) {
  if (!add) d = {};
  warpgroup_product<X, 4 * kCount, false, true>(d, nullptr, a, b);
}

}  // namespace aiter_like::ptx
