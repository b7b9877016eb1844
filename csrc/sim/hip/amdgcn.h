// Models the AMD builtins that hip/platform.h uses, after the CDNA3 and CDNA4 ISA guides.
#pragma once

#include <array>

#include "language.h"

// Not every host compiler has these two types.
namespace sim {
template <uint16_t (*kEncode)(float), float (*kDecode)(uint16_t)>
struct Narrow {
  uint16_t bits;
  Narrow() = default;
  explicit Narrow(float value) : bits(kEncode(value)) {}
  explicit operator float() const { return kDecode(bits); }
};
}  // namespace sim
#define __bf16 sim::Narrow<sim::to_bf16, sim::from_bf16>
#define _Float16 sim::Narrow<sim::to_fp16, sim::from_fp16>

#define address_space(number)  // an attribute of pointers. The host has only one

// ---- Lanes.

inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __builtin_amdgcn_s_waitcnt(int) {}
inline void __builtin_amdgcn_sched_barrier(int) {}
inline void __builtin_amdgcn_s_setprio(int) {}
inline void __builtin_amdgcn_wave_barrier() { sim::sync_wave(); }
inline uint64_t __builtin_amdgcn_ballot_w64(bool vote) { return sim::ballot(vote); }
inline int __builtin_amdgcn_readfirstlane(int word) { return sim::read_lane("shuffle", word, 0); }

inline int __builtin_amdgcn_ds_bpermute(int byte_address, int word) {
  return sim::read_lane("shuffle", word, byte_address >> 2);
}

// The bit-mask mode, which works within 32 lanes.
inline int __builtin_amdgcn_ds_swizzle(int word, int pattern) {
  if (pattern >> 15) sim::fail("this ds_swizzle mode is not modelled");
  const int lane = threadIdx.x % 64;
  const int source = ((lane & pattern) | pattern >> 5) ^ pattern >> 10;
  return sim::read_lane("shuffle", word, (lane & 32) | (source & 31));
}

// The controls that give every lane a source, in rows of 16 lanes.
inline int __builtin_amdgcn_update_dpp(int, int word, int control, int rows, int banks, bool) {
  if (rows != 0xF || banks != 0xF) sim::fail("DPP masks are not modelled");
  const int lane = threadIdx.x % 64;
  int source;
  if (control <= 0xFF) {  // quad_perm
    source = (lane & ~3) | (control >> lane % 4 * 2 & 3);
  } else if (control >= 0x121 && control <= 0x12F) {  // row_ror
    source = (lane & ~15) | ((lane - control) & 15);
  } else if (control == 0x141) {  // row_half_mirror
    source = lane ^ 7;
  } else {
    sim::fail("this DPP control is not modelled");
  }
  return sim::read_lane("shuffle", word, source);
}

// ---- Arithmetic.

inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t picked = 0;
  for (int i = 0; i < 32; i += 8) picked |= uint32_t(bytes >> (selectors >> i & 7) * 8 & 0xFF) << i;
  return picked;
}

inline float __builtin_amdgcn_rsqf(float x) { return 1 / std::sqrt(sim::flushed(x)); }
inline float __builtin_amdgcn_rcpf(float x) { return sim::flushed(1 / sim::flushed(x)); }
inline float __builtin_amdgcn_exp2f(float x) { return sim::flushed(std::exp2(x)); }
inline float __builtin_amdgcn_logf(float x) { return std::log2(sim::flushed(x)); }

// "fp8" means e4m3fnuz on gfx942 and OCP e4m3 on gfx950. Overflow gives NaN on both.
inline int __builtin_amdgcn_cvt_pk_fp8_f32(float low, float high, int old, bool upper_half) {
  const uint32_t quantized =
      sim::to_e4m3(low, AL_ARCH == 942, false) | sim::to_e4m3(high, AL_ARCH == 942, false) << 8;
  return upper_half ? (old & 0xFFFF) | quantized << 16 : (old & 0xFFFF0000) | quantized;
}

inline std::array<float, 2> __builtin_amdgcn_cvt_pk_f32_fp8(int word, bool upper_half) {
  const uint32_t quantized = uint32_t(word) >> (upper_half ? 16 : 0);
  return {sim::from_e4m3(quantized & 0xFF, AL_ARCH == 942),
          sim::from_e4m3(quantized >> 8 & 0xFF, AL_ARCH == 942)};
}

// ---- Time.

inline uint64_t __builtin_amdgcn_s_memrealtime() { return sim::clock_ns() / 10; }
inline void __builtin_amdgcn_s_sleep(int) { sim::yield(); }
