// The kernels that take no fp8.
// AL_INSTANCES: bf16 fp16
#include "kernels/mla/dispatch.h"

namespace aiter_like {

AL_MLA_KERNEL(NarrowMLA<AL_INSTANCE, PagedKeys, false>)
AL_MLA_KERNEL(MiddleMLA<AL_INSTANCE, PagedKeys, false>)
AL_MLA_KERNEL(WideMLA<AL_INSTANCE, PagedKeys, false>)

}  // namespace aiter_like
