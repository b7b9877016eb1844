// These are beside the instances that sparse MLA has too.
// AL_INSTANCES(sm90): 6 7 8 9 16 17 18 19
#include "mla/select.h"

namespace aiter_like {

using FamilyParams = MLAParams;
template <class X>
using MlaKernels = MlaTable<X, FamilyParams, 0>;

}  // namespace aiter_like

#include "kernels/attention/mla/dispatch.h"
