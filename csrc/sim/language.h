// The language extensions and built-in functions that CUDA and HIP have in common.
#pragma once

#include <math.h>

#include <type_traits>

#include "engine.h"
#include "numbers.h"

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)

static constexpr const sim::Dim3& threadIdx = sim::here.thread;
static constexpr const sim::Dim3& blockIdx = sim::here.block;
static constexpr const sim::Dim3& blockDim = sim::here.block_size;
static constexpr const sim::Dim3& gridDim = sim::here.grid_size;

using dim3 = sim::Dim3;

inline void __syncthreads() { sim::sync_block(); }

inline int __popc(uint32_t x) { return std::popcount(x); }
inline int __clz(int x) { return std::countl_zero(uint32_t(x)); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

template <class T>
T min(T a, T b) {
  static_assert(std::is_integral_v<T>, "use fminf");
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  static_assert(std::is_integral_v<T>, "use fmaxf");
  return a < b ? b : a;
}

// Real atomics, since the memory may be shared with another process.
#define AL_SIM_ATOMIC(name, result)                                                      \
  template <class T>                                                                     \
  T name(T* address, std::type_identity_t<T> operand) {                                  \
    T old = *address, updated;                                                           \
    do {                                                                                 \
      updated = result;                                                                  \
    } while (!__atomic_compare_exchange(address, &old, &updated, true, __ATOMIC_RELAXED, \
                                        __ATOMIC_RELAXED));                              \
    return old;                                                                          \
  }
AL_SIM_ATOMIC(atomicAdd, old + operand)
AL_SIM_ATOMIC(atomicMax, max(old, operand))
AL_SIM_ATOMIC(atomicMin, min(old, operand))
AL_SIM_ATOMIC(atomicOr, old | operand)
AL_SIM_ATOMIC(atomicExch, operand)
#undef AL_SIM_ATOMIC
