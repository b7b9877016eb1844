// Joins the vendor's MLA kernels to the binding: NarrowMLA, MiddleMLA and WideMLA, of which the
// last two may be the same. Each is compiled in a file of its own for each dtype, to build in
// parallel.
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
template <class X, class Keys>
auto with_mla_kernel(int64_t rows, auto use) {
  if (rows <= NarrowMLA<X, Keys>::kTile.rows) return use(NarrowMLA<X, Keys>{});
  if (rows <= MiddleMLA<X, Keys>::kTile.rows) return use(MiddleMLA<X, Keys>{});
  return use(WideMLA<X, Keys>{});
}

template <class Keys>
MLATile tile_of(int64_t rows) {
  return with_mla_kernel<bf16, Keys>(rows, [](auto kernel) { return kernel.kTile; });
}

template <class Keys>
void launch_mla(const typename Keys::Params& p, const Stream& stream) {
  with_16bit_type(p.dtype, [&]<class X>(X) {
    with_mla_kernel<X, Keys>(p.schedule.shape.tile_rows,
                             [&]<class Kernel>(Kernel) { launch_mla_kernel<Kernel>(p, stream); });
  });
}

}  // namespace aiter_like
