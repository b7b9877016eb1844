// Models cuda/ptx/tma.h. A box lands at once, so a wrong byte count shows as a deadlock.
#pragma once

#include <ptx/hopper.h>

#include "host/runtime.h"

namespace aiter_like::ptx {

struct Axis {
  int64_t size, byte_stride;
  int box;
};

struct TensorMap {
  const char* data;
  int64_t columns;
  Axis axes[3];
};

template <int kCount>
TensorMap tensor_map(int, const void* data, int64_t columns, const Axis (&axes)[kCount]) {
  TensorMap map{static_cast<const char*>(data), columns, {{1, 0, 1}, {1, 0, 1}, {1, 0, 1}}};
  bool is_valid = reinterpret_cast<uintptr_t>(data) % 16 == 0 && columns > 0;
  for (int i = 0; i < kCount; ++i) {
    const Axis axis = map.axes[i] = axes[i];
    is_valid &= axis.size > 0 && axis.box > 0 && axis.box <= 256 &&
                (axis.size == 1 || axis.byte_stride % 16 == 0);
  }
  if (!is_valid) runtime::fail("describe a tensor to TMA", "a driver would refuse it");
  return map;
}

inline void prefetch_tensor_map(const TensorMap&) {}

inline bool elect_one() {
  sim::sync_wave();
  return threadIdx.x % 32 == 0;
}

inline void mbarrier_expect(uint32_t barrier, uint32_t bytes) {
  MBarrier::at(barrier).settle(0, -int(bytes));
}

inline void mbarrier_arrive_expecting(uint32_t barrier, uint32_t bytes) {
  MBarrier::at(barrier).settle(1, -int(bytes));
}

// Calls `f(in shared memory, in the tensor or null)` for each element. Returns the box's bytes.
int for_box(uint32_t place, const TensorMap& map, int x, int y, int z, int w, auto f) {
  if (place % 128) sim::fail("a box's place in shared memory is misaligned");
  const int corner[] = {y, z, w}, rows = map.axes[0].box * map.axes[1].box * map.axes[2].box;
  for (int row = 0; row < rows; ++row) {
    int64_t offset = 0;
    bool inside = true;
    for (int i = 0, rest = row; i < 3; rest /= map.axes[i++].box) {
      const int at = corner[i] + rest % map.axes[i].box;
      inside &= at >= 0 && at < map.axes[i].size;
      offset += at * map.axes[i].byte_stride;
    }
    for (int column = x; column < x + 64; ++column, place += 2) {
      const bool exists = inside && column >= 0 && column < map.columns;
      f(sim::here.shared + (place ^ (place >> 3 & 0x70)),
        exists ? const_cast<char*>(map.data) + offset + 2 * column : nullptr);
    }
  }
  return rows * 128;
}

inline void tma_load(uint32_t to, const TensorMap& map, uint32_t barrier, int x, int y, int z,
                     int w = 0) {
  const int bytes = for_box(to, map, x, y, z, w, [](void* shared, const void* global) {
    global ? std::memcpy(shared, global, 2) : std::memset(shared, 0, 2);
  });
  MBarrier::at(barrier).settle(0, bytes);
}

inline void tma_store(uint32_t from, const TensorMap& map, int x, int y, int z, int w) {
  for_box(from, map, x, y, z, w, [](const void* shared, void* global) {
    if (global) std::memcpy(global, shared, 2);
  });
}

inline void commit_stores() {}
inline void wait_until_stores_have_read() {}

inline void tma_load_once(uint32_t to, const TensorMap& map, uint32_t barrier, int x, int y,
                          int z) {
  tma_load(to, map, barrier, x, y, z);
}

}  // namespace aiter_like::ptx
