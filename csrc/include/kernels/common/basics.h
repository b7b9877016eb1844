// What both platform headers build on: bit casts, register arrays, and the shape of a kernel.
//
// A kernel is a struct that the platform's `launch_kernel<Kernel>(grid, params, stream)` runs:
//
//   struct Kernel {
//     static constexpr int kThreads = 128;        // per block, unless the grid asks for fewer
//     static constexpr int kMinBlocks = 4;        // optional: resident per compute unit
//     static constexpr bool kStartsEarly = true;  // optional: `run` calls wait_for_prior_grid()
//     struct Shared { ... };                      // optional: the block's shared memory (LDS)
//     static AL_DEVICE void run(const Params& p /*, Shared& shared */);
//   };
#pragma once

#include "params/common.h"

#ifdef AL_SIMULATED  // the CPU compiler decides for itself, which builds several times faster
#define AL_DEVICE inline
#define AL_UNROLL
#define AL_NO_UNROLL
#else
#define AL_DEVICE __device__ inline __attribute__((always_inline))
#define AL_UNROLL _Pragma("unroll")
#define AL_NO_UNROLL _Pragma("unroll 1")
#endif

namespace aiter_like {

constexpr float kInfinity = __builtin_huge_valf();

template <class To, class From>
AL_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// Values in registers: index it with compile-time constants only.
template <class T, int kSize>
struct Array {
  T item[kSize];

  AL_DEVICE T& operator[](int i) { return item[i]; }
  AL_DEVICE const T& operator[](int i) const { return item[i]; }
};

template <int kSize>
using Floats = Array<float, kSize>;

template <int kSize, class T>
AL_DEVICE Array<T, kSize> filled(T value) {
  Array<T, kSize> all;
  AL_UNROLL
  for (int i = 0; i < kSize; ++i) all[i] = value;
  return all;
}

// Applies a 32-bit cross-lane move to each word of `value`.
template <class T, class Move>
AL_DEVICE T move_words(const T& value, Move move) {
  auto words = bit_cast<Array<uint32_t, sizeof(T) / 4>>(value);
  AL_UNROLL
  for (int i = 0; i < int(sizeof(T) / 4); ++i) words[i] = move(words[i]);
  return bit_cast<T>(words);
}

struct Grid {
  int64_t x, y = 1;  // blocks; an empty grid launches nothing
  int threads = 0;   // a multiple of the wave size; 0 means the kernel's kThreads
};

template <class Kernel>
constexpr int kSharedBytesOf = 0;
template <class Kernel>
  requires requires { typename Kernel::Shared; }
constexpr int kSharedBytesOf<Kernel> = sizeof(typename Kernel::Shared);

template <class Kernel>
constexpr int kMinBlocksOf = 1;
template <class Kernel>
  requires requires { Kernel::kMinBlocks; }
constexpr int kMinBlocksOf<Kernel> = Kernel::kMinBlocks;

template <class Kernel, class Params>
AL_DEVICE void run_kernel(const Params& params, void* shared) {
  if constexpr (kSharedBytesOf<Kernel> > 0) {
    Kernel::run(params, *static_cast<typename Kernel::Shared*>(shared));
  } else {
    Kernel::run(params);
  }
}

}  // namespace aiter_like
