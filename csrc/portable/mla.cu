#include "mla/select.h"

namespace aiter_like {

using FamilyParams = MLAParams;
template <class X>
using MlaKernels = MlaTable<X, FamilyParams, 0>;

}  // namespace aiter_like

#include "kernels/attention/mla/dispatch.h"
