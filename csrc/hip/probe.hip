#include "kernels/probe/probe.h"

#include "dequantize.h"
#include "matrix.h"

namespace aiter_like {

struct AmdInstructions {
  // With kTerms terms and kSums sums in each lane.
  template <class X, int kTerms, int kSums>
  static AL_DEVICE ProbeResult product(const ProbeOperands& in) {
    using Operand = Packed<X, kTerms>;
    return as_result(
        multiply(leading<Operand>(in.a), leading<Operand>(in.b), leading<Floats<kSums>>(in.c)));
  }

  static AL_DEVICE ProbeResult scale_fp8(const ProbeOperands& in) {
    ProbeResult result;
    with_dequantizer<bf16>(Floats<1>{in.c[0]}, kNativeE4M3, [&](auto dequantize) {
      result = as_result(dequantize(leading<Packed<fp8, 16>>(in.a), in.c[0]));
    });
    return result;
  }

  static AL_DEVICE ProbeResult run(Instruction instruction, const ProbeOperands& in,
                                   const void* shared_a) {
    switch (instruction) {
      case Instruction::kMatrixBf16: return product<bf16, 4, 4>(in);
      case Instruction::kMatrixFp16: return product<fp16, 4, 4>(in);
      case Instruction::kMatrixFp8: return product<fp8, 8, 4>(in);
      case Instruction::kLargeMatrixBf16: return product<bf16, 8, 16>(in);
      case Instruction::kLargeMatrixFp16: return product<fp16, 8, 16>(in);
      case Instruction::kLargeMatrixFp8: return product<fp8, 8, 16>(in);
#if AL_ARCH == 950
      case Instruction::kWideMatrixBf16: return product<bf16, 8, 4>(in);
      case Instruction::kWideMatrixFp16: return product<fp16, 8, 4>(in);
      case Instruction::kWideMatrixFp8: return product<fp8, 32, 4>(in);
      case Instruction::kLargeWideMatrixFp8: return product<fp8, 32, 16>(in);
      case Instruction::kLoadMatrices:
        return as_result(amdgcn::read_transposed(static_cast<const bf16*>(shared_a)));
      case Instruction::kLoadFp8Matrices:
        return as_result(amdgcn::read_transposed(static_cast<const fp8*>(shared_a)));
#endif
      case Instruction::kPermuteBytes:
        return {permute_bytes(in.a[1], in.a[0], in.b[0] & 0x07070707)};
      case Instruction::kFp8ToFp16: return as_result(native_e4m3_to_fp16(in.a[0]));
      case Instruction::kFp8ToBf16: return scale_fp8(in);
      default: return {};
    }
  }
};

void launch(const ProbeParams& params, const Stream& stream) {
  Probe<AmdInstructions>::launch(params, stream);
}

}  // namespace aiter_like
