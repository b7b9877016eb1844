#include "kernels/moe/combine.h"
#include "kernels/moe/dispatch.h"
#include "kernels/moe/rows.h"

namespace aiter_like {

// Not measured. Three dispatch blocks fit in the LDS of gfx942.
void launch(const DispatchParams& p, const Stream& stream) {
  Dispatch<256, 4, 3>::launch(p, stream);
}

void launch(const CombineParams& p, const Stream& stream) {
  with_16bit_type(p.out.dtype, [&]<class X>(X) { Combine<X, 256, 8, 3>::launch(p, stream); });
}

void launch(const CopyRowsParams& p, const Stream& stream) { CopyRows<256, 4>::launch(p, stream); }
void launch(const SanitizeParams& p, const Stream& stream) { Sanitize::launch(p, stream); }

}  // namespace aiter_like
