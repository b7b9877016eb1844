#include "kernels/attention/common/slot_keys.h"
#include "mla/select.h"

namespace aiter_like {

using FamilyParams = SparseMLAParams;
template <class X>
using MlaKernels = MlaTable<X, FamilyParams, kSlotList>;

}  // namespace aiter_like

#include "kernels/attention/mla/dispatch.h"
