// AL_INSTANCES: bf16 fp16
#include "kernels/mla/dispatch.h"

namespace aiter_like {

AL_MLA_KERNEL(MiddleMLA<AL_INSTANCE, PagedKeys>)

}  // namespace aiter_like
