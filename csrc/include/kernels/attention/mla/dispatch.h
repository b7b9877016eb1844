// Joins a vendor's table of MLA kernels to a binding. The family's source file includes this last,
// after it has defined FamilyParams and MlaKernels<X>.
#pragma once

#include <initializer_list>

namespace aiter_like {

#if AL_INSTANCE > 0
template <>
void launch_in_instance<AL_INSTANCE>(const FamilyParams& p, const Stream& stream) {
  using X = std::conditional_t<(AL_INSTANCE < 10), bf16, fp16>;
  MlaKernels<X>::launch<AL_INSTANCE>(p, stream);
}
#else
// The smallest tile that holds so many rows, or else the largest.
MLATile mla_tile(int64_t rows) {
  using Table = MlaKernels<bf16>;
  MLATile tile{};
  const auto keep = [&]<class Found>(Found) {
    if constexpr (!Found::kNeeds) tile = Table::KernelOf<Found>::kTile;
  };
  for (const Features size : {kM16, kM32, kM64}) {
    const auto suits = [&](Features has, Features needs) { return has & size && !needs; };
    if (Table::find(suits, keep) && rows <= tile.rows) break;
  }
  return tile;
}

void launch(const FamilyParams& p, const Stream& stream) {
  with_16bit_type(p.dtype, [&]<class X>(X) { MlaKernels<X>::template launch<0>(p, stream); });
}
#endif

}  // namespace aiter_like
