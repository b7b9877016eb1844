// Bank conflicts of ds_read_b128, worked out while compiling. LDS serves a row of banks in a cycle,
// 128 bytes on gfx942 and 256 on gfx950, and to a fixed group of lanes that are not neighbours.
#pragma once

#include <algorithm>

#include "platform.h"

namespace aiter_like::banks {

constexpr int kChunks = AL_ARCH == 942 ? 8 : 16;  // of 16 bytes, in a row of banks

// gfx942 serves lanes 0-3 with 20-23, 4-7 with 16-19, 8-11 with 28-31 and 12-15 with 24-27. gfx950
// serves the first and last of those groups at once, and then the other two. Lanes 32-63 follow.
constexpr int group_of(int lane) {
  const int group = (lane / 4 ^ lane / 16 % 2) % 4;
  return lane / 32 * 4 + (AL_ARCH == 942 ? group : group == 1 || group == 2);
}

// The most lanes of a group that want the same banks, if each reads 16 bytes at its `offset` among
// elements of X. 1 is no conflict.
template <class X = uint16_t, class Offset>
constexpr int ways(Offset offset) {
  int lanes[8][kChunks] = {}, most = 0;
  for (int lane = 0; lane < kWaveSize; ++lane) {
    most = std::max(most, ++lanes[group_of(lane)][offset(lane) * sizeof(X) / 16 % kChunks]);
  }
  return most;
}

// The same for writes of kBytes, and for reads of 8. Those are served to as many neighbouring lanes
// as fill a row of banks, which for a write is always 128 bytes.
template <int kBytes, int kRowBytes = 128, class X = uint16_t, class Offset>
constexpr int ways_in_order(Offset offset) {
  constexpr int kGroup = kRowBytes / kBytes;
  int lanes[kWaveSize / kGroup][kGroup] = {}, most = 0;
  for (int lane = 0; lane < kWaveSize; ++lane) {
    most = std::max(most, ++lanes[lane / kGroup][offset(lane) * sizeof(X) / kBytes % kGroup]);
  }
  return most;
}

static_assert(ways_in_order<16>([](int lane) { return lane * 32; }) == 4);
static_assert(ways([](int lane) { return lane * 8; }) == 1);
static_assert(ways([](int lane) { return lane * 128; }) == kChunks);

}  // namespace aiter_like::banks
