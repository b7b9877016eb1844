#include "kernels/probe/probe.h"

#include <ptx/matrix.h>
#if AL_HOPPER_KERNELS
#include "sm90/pipeline.h"
#endif

namespace aiter_like {

using Words4 = Array<uint32_t, 4>;

struct NvidiaInstructions {
  template <class X>
  static AL_DEVICE ProbeResult multiply(const ProbeOperands& in) {
    auto c = leading<Floats<4>>(in.c);
    ptx::mma(X{}, &c[0], &c[2], leading<Words4>(in.a), in.b[0], in.b[1]);
    return as_result(c);
  }

  static AL_DEVICE ProbeResult run(Instruction instruction, const ProbeOperands& in,
                                   const void* shared_a) {
    const uint32_t row = ptx::shared_address(shared_a);
    switch (instruction) {
      case Instruction::kMatrixBf16: return multiply<bf16>(in);
      case Instruction::kMatrixFp16: return multiply<fp16>(in);
#if AL_ARCH >= 89
      case Instruction::kMatrixFp8: return multiply<fp8>(in);
#endif
      case Instruction::kLoadMatrices:
        return as_result(Array<Words4, 2>{ptx::ldmatrix(row), ptx::ldmatrix_transposed(row)});
      default: return {};
    }
  }
};

#if AL_HOPPER_KERNELS
// m64n64k32. Lanes 2 n and 2 n + 1 bring the terms of b's column n, and of a's row n if that too
// goes through shared memory.
struct WgmmaProbe {
  static constexpr int kThreads = kWarpgroup;
  using Shared = SmemTileSw128;

  static AL_DEVICE void run(const ProbeParams& p, Shared& tile) {
    const int64_t lane = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    const auto in = reinterpret_cast<const ProbeOperands*>(p.operands)[lane];
    const uint32_t start = ptx::shared_address(&tile), row = threadIdx.x / 2,
                   half = threadIdx.x % 2;
    const auto a = leading<Words4>(in.a);
    ptx::store_shared(start + tile.offset(row, half), leading<Words4>(in.b));
    ptx::store_shared(start + tile.offset(row, 2 + half), a);
    ptx::fence_async_proxy();
    sync_block();
    const Descriptor terms = Descriptor::of(start);
    const auto product = [&](const auto& left) {
      auto d = bit_cast<ptx::Accumulator<64>>(in.c);
      ptx::pin(d);
      ptx::wgmma_begin();
      ptx::wgmma(fp8{}, d, left, terms + 0);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin(d);
      return as_result(d);
    };
    reinterpret_cast<ProbeResult*>(p.results)[lane] =
        p.instruction == Instruction::kWgmmaFp8 ? product(a) : product(terms + 32);
  }
};
#endif

void launch(const ProbeParams& params, const Stream& stream) {
#if AL_HOPPER_KERNELS
  if (params.instruction >= Instruction::kWgmmaFp8)
    return launch_kernel<WgmmaProbe>({params.lanes / kWarpgroup}, params, stream);
#endif
  Probe<NvidiaInstructions>::launch(params, stream);
}

}  // namespace aiter_like
