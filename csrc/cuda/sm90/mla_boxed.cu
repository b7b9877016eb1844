// AL_INSTANCES: bf16 fp16
#include "kernels/mla/dispatch.h"

namespace aiter_like {

AL_MLA_KERNEL(BoxedMLA<AL_INSTANCE>)

}  // namespace aiter_like
