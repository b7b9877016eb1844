// What Hopper pipelines are built from: swizzled tiles of shared memory, and a ring of stages.
#pragma once

#include <ptx/hopper.h>

#include "matrix.h"

namespace aiter_like {

constexpr int kWarpgroup = 128;

// For a warpgroup whose threads began with kAtLaunch registers.
template <int kAtLaunch, int kRegisters>
AL_DEVICE void set_registers() {
  if constexpr (kRegisters < kAtLaunch) ptx::release_registers<kRegisters>();
  if constexpr (kRegisters > kAtLaunch) ptx::claim_registers<kRegisters>();
}

// 64 rows of 64 16-bit values, in the 128-byte swizzle that wgmma reads.
struct alignas(1024) SmemTileSw128 {
  static constexpr int kRows = 64, kColumns = 64, kRowBytes = 128, kBytes = kRows * kRowBytes;

  char bytes[kBytes];

  // Where a row's `chunk`-th 16 bytes are.
  static AL_DEVICE uint32_t offset(int row, int chunk) {
    return row * kRowBytes + (chunk ^ row % 8) * 16;
  }

  // This lane's row offset for moving columns [16 step, 16 step + 16) of its warp's 16 rows.
  static AL_DEVICE uint32_t ldmatrix_offset(int step) {
    return offset(wave_id() % 4 * 16 + lane_id() % 16, lane_id() / 16) ^ step * 32;
  }
};

// Names consecutive swizzled tiles to wgmma. Adding bytes to it moves the start.
struct Descriptor {
  uint32_t low;

  static AL_DEVICE Descriptor of(uint32_t address) {
    return {address >> 4 | SmemTileSw128::kBytes >> 4 << 16};
  }

  AL_DEVICE uint64_t operator+(uint32_t bytes) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62,
                       kEightRows = 8 * SmemTileSw128::kRowBytes >> 4;
    return kSwizzle128 | kEightRows << 32 | (low + (bytes >> 4));
  }
};

// 64 rows of 16 values, which is one wgmma's worth, as unswizzled 8 x 8 tiles.
struct alignas(128) SmemTileNoSwizzle {
  char tiles[8][2][128];

  // This lane's row address for moving its warp's 16 rows.
  AL_DEVICE uint32_t ldmatrix_address() const {
    return ptx::shared_address(tiles[wave_id() % 4 * 2 + lane_id() / 8 % 2][lane_id() / 16] +
                               lane_id() % 8 * 16);
  }

  AL_DEVICE uint64_t descriptor() const {
    return uint64_t{sizeof tiles[0] >> 4} << 32 | sizeof tiles[0][0] >> 4 << 16 |
           ptx::shared_address(this) >> 4;
  }
};

// A place in a ring of stages, and the parity of the lap.
template <int kStages>
struct PipelineState {
  uint32_t stage = 0, parity = 0;

  AL_DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }

  AL_DEVICE uint32_t previous_stage() const { return stage ? stage - 1 : kStages - 1; }
};

struct alignas(8) Barrier {
  uint64_t state;

  AL_DEVICE uint32_t address() const { return ptx::shared_address(this); }
  AL_DEVICE void init(int count) { ptx::mbarrier_init(address(), count); }
  AL_DEVICE bool test(uint32_t parity) const { return ptx::mbarrier_test(address(), parity); }
  AL_DEVICE void wait(uint32_t parity) const { ptx::mbarrier_wait(address(), parity); }

  // One arrival for the warp, after all that its lanes have written.
  AL_DEVICE void arrive_as_warp() {
    sync_wave();
    ptx::mbarrier_arrive(address(), lane_id() == 0);
  }
};

AL_DEVICE void arrive(Barrier& barrier, bool condition = true) {
  ptx::mbarrier_arrive(barrier.address(), condition);
}

// The producer fills a stage once it is empty, and the consumers use it once it is full.
struct StageBarriers {
  Barrier full, empty;
};

}  // namespace aiter_like
