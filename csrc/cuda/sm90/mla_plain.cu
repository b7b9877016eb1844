// The kernels for dense attention without fp8.
// AL_INSTANCES: bf16 fp16
#include "kernels/mla/dispatch.h"

namespace aiter_like {

AL_MLA_KERNEL(BoxedMLA<AL_INSTANCE>)
AL_MLA_KERNEL(PlainMLA<AL_INSTANCE, 16>)

}  // namespace aiter_like
