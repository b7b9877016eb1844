// The plain structs in which a binding hands tensors, indices and a stream to a kernel.
#pragma once

#include <cstdint>
#include <type_traits>

#if defined(__CUDACC__) || defined(__HIP__)
#define AL_HOST_DEVICE __host__ __device__ inline __attribute__((always_inline))
#else
#define AL_HOST_DEVICE inline
#endif

namespace aiter_like {

enum class DType : uint8_t {
  kBool,
  kU8,
  kI8,
  kI16,
  kI32,
  kI64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kE4M3,
  kE4M3Fnuz,
  kE5M2,
  kE5M2Fnuz,
  kE8M0,
  kE2M1x2,  // two values in a byte
  kOther,
};

AL_HOST_DEVICE constexpr bool is_fp8(DType dtype) {
  return dtype >= DType::kE4M3 && dtype <= DType::kE5M2Fnuz;
}

// Element types. They only hold bits: kernels compute in fp32 (kernels/common/packed.h).
struct bf16 {
  uint16_t bits;
};
struct fp16 {
  uint16_t bits;
};
struct fp8 {  // the format is a run-time DType
  uint8_t bits;
};

// Calls `f` with a value of the 16-bit element type that `dtype` names.
template <class F>
void with_16bit_type(DType dtype, F f) {
  dtype == DType::kBF16 ? f(bf16{}) : f(fp16{});
}

// Kernels count rows, slots and tokens in 32 bits. Byte offsets are always 64-bit.
constexpr int64_t kMaxCount = INT32_MAX - (1 << 20);

template <class A, class B>
AL_HOST_DEVICE constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
AL_HOST_DEVICE constexpr A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// Division of a number in [0, 2^31) by a run-time constant, as a multiply and a shift.
struct FastDiv {
  struct Result {
    int quotient, remainder;
  };

  int divisor;
  uint32_t multiplier, shift;

  static FastDiv by(int64_t divisor) {
    const uint64_t d = divisor > 0 ? divisor : 1;  // an empty axis is never divided by
    uint32_t shift = 0;
    while ((uint64_t{1} << shift) < d) ++shift;
    return {int(d), uint32_t((((uint64_t{1} << shift) - d) << 32) / d + 1), shift};
  }

  AL_HOST_DEVICE int div(int n) const {
    return (uint32_t(uint64_t(uint32_t(n)) * multiplier >> 32) + uint32_t(n)) >> shift;
  }

  AL_HOST_DEVICE Result divmod(int n) const {
    const int quotient = div(n);
    return {quotient, n - quotient * divisor};
  }
};

// A tensor whose first kRank axes are strided. An absent tensor has null data.
template <int kRank>
struct Strided {
  char* data;
  int64_t byte_stride[kRank];
  DType dtype;

  AL_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // Indices are never negative, and taking them as unsigned saves a multiply on each axis.
  template <class T = char, class... Index>
  AL_HOST_DEVICE T* at(Index... index) const {
    static_assert(sizeof...(index) == kRank);
    int axis = 0;
    char* address = data;
    ((address += std::make_unsigned_t<Index>(index) * byte_stride[axis++]), ...);
    return reinterpret_cast<T*>(address);
  }
};

// One int32 or int64, by default -1. Nothing waits for its load until `value` is called.
struct PendingIndex {
  int32_t low = -1, last = -1;

  static AL_HOST_DEVICE PendingIndex load(const void* address, DType dtype) {
    const int32_t* words = static_cast<const int32_t*>(address);
    return {words[0], words[dtype == DType::kI64]};
  }

  AL_HOST_DEVICE int64_t value(DType dtype) const {
    return uint64_t(last >> (dtype == DType::kI64 ? 0 : 31)) << 32 | uint32_t(low);
  }
};

AL_HOST_DEVICE int64_t load_index(const void* address, DType dtype) {
  return PendingIndex::load(address, dtype).value(dtype);
}

// A vector of int32 or int64.
struct Indices : Strided<1> {
  AL_HOST_DEVICE int64_t operator[](int i) const { return load_index(at(i), dtype); }
};

// How a kernel reports bad data without stopping: it writes `site` to a word of host memory, and
// the next op call raises the error that the site describes (host/call.h).
struct Fault {
  static constexpr int kDetailShift = 48;  // `site` is a host address, which fits below this bit

  uint64_t* word;
  uint64_t site;

  AL_HOST_DEVICE void report(uint16_t detail = 0) const {
    *static_cast<volatile uint64_t*>(word) = site | uint64_t{detail} << kDetailShift;
  }
};

// The size of a table that device-side indices point into.
struct Bound {
  int64_t size;
  Fault fault;

  // Whether `index` lies in the table; if not, that is a fault.
  AL_HOST_DEVICE bool holds(int64_t index) const {
    if (uint64_t(index) < uint64_t(size)) return true;
    fault.report();
    return false;
  }

  // The same, but a negative index is padding: false, and no fault.
  AL_HOST_DEVICE bool holds_unless_padding(int64_t index) const {
    return index >= 0 && holds(index);
  }
};

// Where a kernel is launched.
struct Stream {
  void* handle;
  int device;
  int compute_units;
  bool overlap_launch = true;  // programmatic dependent launch, on GPUs that have it
};

}  // namespace aiter_like
