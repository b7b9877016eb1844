// Models cuda/ptx/core.h.
#pragma once

#include "kernels/common/basics.h"
#include "language.h"

namespace aiter_like::ptx {

inline void* dynamic_shared_memory() { return sim::here.shared; }

inline float rsqrt(float x) { return 1 / std::sqrt(x); }
inline float rcp(float x) { return sim::flushed(1 / sim::flushed(x)); }
inline float ex2(float x) { return sim::flushed(std::exp2(x)); }
inline float lg2(float x) { return std::log2(sim::flushed(x)); }
inline float tanh(float x) { return std::tanh(x); }

inline uint32_t cvt_bf16x2(float low, float high) {
  return sim::to_bf16(low) | uint32_t{sim::to_bf16(high)} << 16;
}

inline uint32_t cvt_f16x2(float low, float high) {
  return sim::to_fp16(low) | uint32_t{sim::to_fp16(high)} << 16;
}

inline float cvt_f32_f16(uint16_t half) { return sim::from_fp16(half); }

inline uint16_t cvt_e4m3x2(float low, float high) {
  return sim::to_e4m3(low, false, true) | sim::to_e4m3(high, false, true) << 8;
}

inline uint16_t cvt_e5m2x2(float low, float high) {
  return sim::to_e5m2(low) | sim::to_e5m2(high) << 8;
}

inline Array<uint32_t, 2> cvt_f16x2_e4m3x2(uint32_t quantized) {
  const auto value = [=](int i) { return sim::from_e4m3(quantized >> 8 * i & 0xFF, false); };
  return {cvt_f16x2(value(0), value(1)), cvt_f16x2(value(2), value(3))};
}

inline void griddep_wait() {}
inline void griddep_launch_dependents() {}

inline uint64_t global_timer_ns() { return sim::clock_ns(); }

inline void prefetch_to_l2(const void*) {}

// Real atomics, since the memory may be shared with another process.
inline void st_release_sys(uint64_t* address, uint64_t value) {
  __atomic_store_n(address, value, __ATOMIC_RELEASE);
}

inline uint64_t ld_acquire_sys(const uint64_t* address) {
  return __atomic_load_n(address, __ATOMIC_ACQUIRE);
}

inline uint64_t ld_relaxed_sys(const uint64_t* address) {
  return __atomic_load_n(address, __ATOMIC_RELAXED);
}

inline uint32_t atom_add_acq_rel_gpu(uint32_t* address, uint32_t value) {
  return __atomic_fetch_add(address, value, __ATOMIC_ACQ_REL);
}

}  // namespace aiter_like::ptx
