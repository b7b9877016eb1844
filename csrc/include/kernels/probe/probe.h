// Runs one instruction on each wave's operands, and stores the registers just as they come out.
// Those of the platform header are here; `Vendor::run` has the ones that only one vendor has.
#pragma once

#include "kernels/common/packed.h"
#include "params/probe.h"

namespace aiter_like {

using ProbeResult = Array<uint32_t, 32>;

struct ProbeOperands {
  Array<uint32_t, 8> a, b;
  Floats<32> c;
};

// The first of some registers.
template <class T>
AL_DEVICE T leading(const auto& registers) {
  static_assert(sizeof(T) <= sizeof registers);
  T value;
  __builtin_memcpy(&value, &registers, sizeof value);
  return value;
}

template <class T>
AL_DEVICE ProbeResult as_result(const T& value) {
  const auto words = bit_cast<Array<uint32_t, sizeof value / 4>>(value);
  ProbeResult result;
  AL_UNROLL
  for (int i = 0; i < 32; ++i) result[i] = i < sizeof value / 4 ? words[i] : 0;
  return result;
}

template <class Vendor>
struct Probe {
  static constexpr int kThreads = kWaveSize;
  using Shared = Array<Packed<uint32_t, 4>, kWaveSize>;  // each lane's `a`

  static void launch(const ProbeParams& p, const Stream& stream) {
    launch_kernel<Probe>({p.lanes / kWaveSize}, p, stream);
  }

  static AL_DEVICE void run(const ProbeParams& p, Shared& shared) {
    const int64_t lane = int64_t{blockIdx.x} * kWaveSize + lane_id();
    const auto in = reinterpret_cast<const ProbeOperands*>(p.operands)[lane];
    shared[lane_id()] = leading<Packed<uint32_t, 4>>(in.a);
    sync_wave();
    reinterpret_cast<ProbeResult*>(p.results)[lane] = execute(p.instruction, in, shared);
  }

  static AL_DEVICE ProbeResult execute(Instruction instruction, const ProbeOperands& in,
                                       const Shared& shared) {
    constexpr bool kHasFp8 = kNativeE4M3 != DType::kOther;
    const uint32_t a = in.a[0];
    const auto c = leading<Floats<4>>(in.c);
    switch (instruction) {
      case Instruction::kShuffleXor:
        return {shuffle_xor<1>(a), shuffle_xor<2>(a),  shuffle_xor<4>(a),
                shuffle_xor<8>(a), shuffle_xor<16>(a), shuffle_xor<kWaveSize / 2>(a)};
      case Instruction::kShuffle: return {shuffle(a, in.b[0] % kWaveSize)};
      case Instruction::kUniform: return as_result(uniform(a));
      case Instruction::kBallot: return as_result(ballot(a % 2));
      case Instruction::kApproximations:
        return as_result(
            Floats<4>{fast_rsqrt(c[0]), fast_reciprocal(c[1]), fast_exp2(c[2]), fast_log2(c[3])});
      case Instruction::kPack16:
        return {pack_pair(bf16{}, c[0], c[1]), pack_pair(fp16{}, c[2], c[3])};
      case Instruction::kUnpackFp16: return as_result(unpack_pair(fp16{}, a));
      case Instruction::kPackFp8: return {kHasFp8 ? pack_native_e4m3(c) : 0};
      case Instruction::kUnpackFp8: return as_result(kHasFp8 ? unpack_native_e4m3(a) : Floats<4>{});
      default: return Vendor::run(instruction, in, &shared[lane_id()]);
    }
  }
};

}  // namespace aiter_like
