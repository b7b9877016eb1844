#include "kernels/moe/combine.h"
#include "kernels/moe/dispatch.h"
#include "kernels/moe/rows.h"

namespace aiter_like {

// Measured on one H100, with the ranks side by side on it.
void launch(const DispatchParams& p, const Stream& stream) {
  Dispatch<256, 4, 4>::launch(p, stream);
}

void launch(const CombineParams& p, const Stream& stream) {
  with_16bit_type(p.out.dtype, [&]<class X>(X) { Combine<X, 256, 8, 4>::launch(p, stream); });
}

void launch(const CopyRowsParams& p, const Stream& stream) { CopyRows<256, 4>::launch(p, stream); }
void launch(const SanitizeParams& p, const Stream& stream) { Sanitize::launch(p, stream); }

}  // namespace aiter_like
