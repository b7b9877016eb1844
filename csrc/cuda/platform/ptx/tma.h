// Hopper's tensor memory accelerator, which copies a box of a tensor to or from shared memory on
// one thread's word. Elements are 16-bit, or pairs of fp8, and a box's rows are 128 bytes, in the
// swizzle of a SmemTileSw128.
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <ptx/hopper.h>

#include "host/runtime.h"

namespace aiter_like::ptx {

// Kernels must find it in their parameters.
using TensorMap = CUtensorMap;

struct Axis {
  int64_t size, byte_stride;  // the stride is a multiple of 16
  int box;                    // how many entries one copy takes
};

// `axes` are those after the dense columns, innermost first. A box takes 64 columns.
template <int kCount>
TensorMap tensor_map(int device, const void* data, int64_t columns, const Axis (&axes)[kCount]) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
  cuuint64_t sizes[kCount + 1] = {cuuint64_t(columns)}, strides[kCount];
  cuuint32_t box[kCount + 1] = {64}, steps[kCount + 1] = {1};
  for (int i = 0; i < kCount; ++i) {
    sizes[i + 1] = axes[i].size, box[i + 1] = axes[i].box, steps[i + 1] = 1;
    strides[i] = axes[i].size > 1 ? axes[i].byte_stride : 16;
  }
  cudaSetDevice(device);  // the driver wants a context, which a new thread may not have yet
  TensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kCount + 1, const_cast<void*>(data), sizes,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    runtime::fail("describe a tensor to TMA", "the driver refused its shape");
  }
  return map;
}

AL_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// True in one lane of the warp. The compiler then knows that the copies under it are uniform.
AL_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Makes the phase wait for this many more bytes of boxes.
AL_DEVICE void mbarrier_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// The same, and one arrival.
AL_DEVICE void mbarrier_arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Starts copying the box that begins at these coordinates, the column first. What lies outside the
// tensor arrives as zeros, and counts towards the barrier all the same.
AL_DEVICE void tma_load(uint32_t to, const TensorMap& map, uint32_t barrier, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z)
      : "memory");
}

// The same, but L2 gives these lines up first.
AL_DEVICE void tma_load_once(uint32_t to, const TensorMap& map, uint32_t barrier, int x, int y,
                             int z) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5}], [%2], policy; }" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z)
      : "memory");
}

AL_DEVICE void tma_load(uint32_t to, const TensorMap& map, uint32_t barrier, int x, int y, int z,
                        int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// The other way. What lies outside the tensor is not written.
AL_DEVICE void tma_store(uint32_t from, const TensorMap& map, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
          from),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

AL_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// After this, the shared memory of this thread's committed stores may change.
AL_DEVICE void wait_until_stores_have_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace aiter_like::ptx
