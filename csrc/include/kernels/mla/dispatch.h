// Joins the vendor's MLA kernels to the binding: NarrowMLA, MiddleMLA and WideMLA, of which the
// last two may be the same. A third argument of `false` names the form that takes no fp8, if there
// is one. They are compiled in several files, once for each dtype, so that they build in parallel.
#pragma once

#include "mla_kernels.h"

namespace aiter_like {

template <class Kernel>
void launch_mla_kernel(const typename Kernel::Params& p, const Stream& stream);

// Defines one instance of the above.
#define AL_MLA_KERNEL(...)                                                                  \
  template <>                                                                               \
  void launch_mla_kernel<__VA_ARGS__>(const __VA_ARGS__::Params& p, const Stream& stream) { \
    __VA_ARGS__::launch(p, stream);                                                         \
  }

// Calls `use` with the narrowest kernel that holds so many rows, or else the widest.
template <class X, class Keys, bool kTakesCodes = true>
auto with_mla_kernel(int64_t rows, auto use) {
  if (rows <= NarrowMLA<X, Keys>::kTile.rows) return use(NarrowMLA<X, Keys, kTakesCodes>{});
  if (rows <= MiddleMLA<X, Keys>::kTile.rows) return use(MiddleMLA<X, Keys, kTakesCodes>{});
  return use(WideMLA<X, Keys, kTakesCodes>{});
}

template <class Keys>
MLATile tile_of(int64_t rows) {
  return with_mla_kernel<bf16, Keys>(rows, [](auto kernel) { return kernel.kTile; });
}

template <class Keys>
void launch_mla(const typename Keys::Params& p, const Stream& stream) {
  const int rows = p.schedule.shape.tile_rows;
  const auto launch = [&]<class Kernel>(Kernel) { launch_mla_kernel<Kernel>(p, stream); };
  with_16bit_type(p.dtype, [&]<class X>(X) {
    p.has_fp8 ? with_mla_kernel<X, Keys>(rows, launch)
              : with_mla_kernel<X, Keys, false>(rows, launch);
  });
}

}  // namespace aiter_like
