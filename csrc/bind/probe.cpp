#include "params/probe.h"

#include "host/call.h"

namespace aiter_like {
namespace {

void run_instruction(const Call& call, int64_t instruction, const TensorView& operands,
                     const TensorView& results) {
  call.require(instruction >= 0 && instruction < int(Instruction::kCount),
               "there is no instruction ", instruction);
  check(operands).shape({any("lanes"), 48}).dtype({DType::kI32}).contiguous();
  const Dim lanes("lanes", operands.size(0));
  check(operands).require(lanes % 64 == 0, "have a multiple of 64 lanes, got ", lanes.size);
  check(results).shape({lanes, 32}).dtype({DType::kI32}).contiguous();
  launch(
      ProbeParams{operands.as<uint32_t>(), results.as<uint32_t>(), lanes, Instruction(instruction)},
      call.stream());
}
AL_EXPORT(run_instruction);

}  // namespace
}  // namespace aiter_like
