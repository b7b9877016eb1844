// PTX that the platform header needs. Every header in ptx/ has a twin in sim/cuda/ptx/ that models
// it, so include them with angle brackets and keep inline assembly out of all other files.
#pragma once

#include "kernels/common/basics.h"

namespace aiter_like::ptx {

AL_DEVICE void* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char shared_memory[];
  return shared_memory;
}

#define AL_PTX_UNARY(name, instruction)                  \
  AL_DEVICE float name(float x) {                        \
    float result;                                        \
    asm(instruction " %0, %1;" : "=f"(result) : "f"(x)); \
    return result;                                       \
  }
AL_PTX_UNARY(rsqrt, "rsqrt.approx.f32")
AL_PTX_UNARY(rcp, "rcp.approx.ftz.f32")
AL_PTX_UNARY(ex2, "ex2.approx.ftz.f32")
AL_PTX_UNARY(lg2, "lg2.approx.ftz.f32")
// PTX promises a relative error of 2^-11. An H200's is at most 1.2e-5.
AL_PTX_UNARY(tanh, "tanh.approx.f32")
#undef AL_PTX_UNARY

AL_DEVICE uint32_t cvt_bf16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

AL_DEVICE uint32_t cvt_f16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

AL_DEVICE float cvt_f32_f16(uint16_t half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// sm89 and later.
AL_DEVICE uint16_t cvt_e4m3x2(float low, float high) {
  uint16_t quantized;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(quantized) : "f"(low), "f"(high));
  return quantized;
}

AL_DEVICE uint16_t cvt_e5m2x2(float low, float high) {
  uint16_t quantized;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(quantized) : "f"(low), "f"(high));
  return quantized;
}

// Four fp8 values at once, since splitting the word here costs no instruction.
AL_DEVICE Array<uint32_t, 2> cvt_f16x2_e4m3x2(uint32_t quantized) {
  Array<uint32_t, 2> pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(quantized));
  return pairs;
}

// sm90 and later.
AL_DEVICE void griddep_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
AL_DEVICE void griddep_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

AL_DEVICE uint64_t global_timer_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

AL_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// ---- Ordered accesses to global memory.

AL_DEVICE void st_release_sys(uint64_t* address, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

AL_DEVICE uint64_t ld_acquire_sys(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

AL_DEVICE uint64_t ld_relaxed_sys(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

AL_DEVICE uint32_t atom_add_acq_rel_gpu(uint32_t* address, uint32_t value) {
  uint32_t old;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(address), "r"(value)
               : "memory");
  return old;
}

}  // namespace aiter_like::ptx
