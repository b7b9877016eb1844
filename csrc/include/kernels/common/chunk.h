// Loads and stores of the first `count` elements of a run; the rest reads as zero. With kAligned
// that is one access of all or nothing. Without, it is one per element, at any address.
#pragma once

#include "kernels/common/packed.h"

namespace aiter_like {

template <bool kAligned, int kCount, class T>
AL_DEVICE Packed<T, kCount> load_first(const T* from, int count) {
  if constexpr (kAligned) {
    Packed<T, kCount> run{};
    if (count > 0) run = load<kCount>(from);
    return run;
  } else {
    Array<T, kCount> run{};
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < count) run[i] = from[i];
    }
    return bit_cast<Packed<T, kCount>>(run);
  }
}

template <bool kAligned, class T, int kCount>
AL_DEVICE void store_first(T* to, int count, const Packed<T, kCount>& run) {
  if constexpr (kAligned) {
    if (count > 0) store(to, run);
  } else {
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < count) to[i] = bit_cast<Array<T, kCount>>(run)[i];
    }
  }
}

// From a row whose dtype is X or fp32.
template <bool kAligned, int kCount, class X>
AL_DEVICE Floats<kCount> load_floats(DType dtype, const void* row, int column, int count) {
  const auto fetch = [&]<class T>(T) {
    return widen(load_first<kAligned, kCount>(static_cast<const T*>(row) + column, count));
  };
  return dtype == DType::kF32 ? fetch(float{}) : fetch(X{});
}

// The values at `address(i)`, which are fp32, bf16 or fp16. All the loads are in flight together.
template <int kCount>
AL_DEVICE Floats<kCount> load_any_floats(DType dtype, auto address) {
  Floats<kCount> values;
  const auto fetch = [&]<class T>(T) {
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = widen(*reinterpret_cast<const T*>(address(i)));
  };
  dtype == DType::kF32 ? fetch(float{}) : dtype == DType::kBF16 ? fetch(bf16{}) : fetch(fp16{});
  return values;
}

// Runs of 16 bytes in packed caches, whose rows may be aligned to only 4.
template <class T>
using Words = Packed<uint32_t, sizeof(T) / 4>;

template <class T>
AL_DEVICE T load_run(const void* from, bool is_aligned) {
  constexpr int kWords = Words<T>::kWords;
  const auto* const words = static_cast<const uint32_t*>(from);
  return bit_cast<T>(is_aligned ? load<kWords>(words) : load_first<false, kWords>(words, kWords));
}

template <class T>
AL_DEVICE void store_run(void* to, bool is_aligned, const T& run) {
  auto* const words = static_cast<uint32_t*>(to);
  if (is_aligned) return store(words, bit_cast<Words<T>>(run));
  store_first<false>(words, Words<T>::kWords, bit_cast<Words<T>>(run));
}

}  // namespace aiter_like
