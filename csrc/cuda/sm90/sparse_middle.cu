// AL_INSTANCES: bf16 fp16
#include "kernels/mla/dispatch.h"
#include "kernels/sparse/slot_keys.h"

namespace aiter_like {

AL_MLA_KERNEL(MiddleMLA<AL_INSTANCE, SlotKeys>)

}  // namespace aiter_like
