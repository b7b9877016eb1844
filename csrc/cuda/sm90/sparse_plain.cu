// The kernels that take no fp8.
// AL_INSTANCES: bf16 fp16
#include "kernels/mla/dispatch.h"
#include "kernels/sparse/slot_keys.h"

namespace aiter_like {

AL_MLA_KERNEL(NarrowMLA<AL_INSTANCE, SlotKeys, false>)
AL_MLA_KERNEL(MiddleMLA<AL_INSTANCE, SlotKeys, false>)
AL_MLA_KERNEL(WideMLA<AL_INSTANCE, SlotKeys, false>)

}  // namespace aiter_like
