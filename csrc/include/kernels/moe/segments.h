// Cuts the rows of a token's payloads into segments that one wave moves with all of its loads in
// flight. Long and short rows then take the same path, and run side by side.
#pragma once

#include "params/moe.h"
#include "platform.h"

namespace aiter_like {

template <int kLoads>
struct Segments {
  using Vector = unsigned __int128;

  struct Segment {
    int payload, column, bytes;
  };

  int first[kMaxPayloads];  // each payload's first segment
  FastDiv per_row;

  static Segments of(const Payloads& payloads) {
    Segments segments;
    int count = 0;
    for (int i = 0; i < kMaxPayloads; ++i) {
      const Payload& payload = payloads.item[i];
      segments.first[i] = i < payloads.count ? count : INT32_MAX;
      if (i < payloads.count) count += ceil_div(payload.row_bytes, span(payload));
    }
    segments.per_row = FastDiv::by(count);
    return segments;
  }

  static AL_HOST_DEVICE int span(const Payload& payload) {
    return kWaveSize * kLoads * payload.access_bytes;
  }

  AL_DEVICE Segment find(const Payloads& payloads, int segment) const {
    int index = 0;
    AL_UNROLL
    for (int i = 1; i < kMaxPayloads; ++i) index += segment >= first[i];
    const Payload& payload = payloads.item[index];
    const int column = (segment - first[index]) * span(payload);
    return {index, column, min(payload.row_bytes - column, span(payload))};
  }

  // Reads `bytes` once, and writes them to `target(0)` up to `target(targets - 1)`.
  template <class Target>
  static AL_DEVICE void copy(int access_bytes, const char* from, int bytes, int targets,
                             Target target) {
    if (access_bytes == 16) return copy_as<Vector>(from, bytes, targets, target);
    if (access_bytes == 4) return copy_as<uint32_t>(from, bytes, targets, target);
    copy_as<uint8_t>(from, bytes, targets, target);
  }

  template <class Unit, class Target>
  static AL_DEVICE void copy_as(const char* from, int bytes, int targets, Target target) {
    const int units = bytes / int(sizeof(Unit)) - lane_id();
    if (units <= 0) return;
    Array<Unit, kLoads> held{};
    AL_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int at = i * kWaveSize;
      if (at < units) held[i] = (reinterpret_cast<const Unit*>(from) + lane_id())[at];
    }
    AL_NO_UNROLL
    for (int t = 0; t < targets; ++t) {
      Unit* const to = reinterpret_cast<Unit*>(target(t)) + lane_id();
      AL_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        if (i * kWaveSize < units) to[i * kWaveSize] = held[i];
      }
    }
  }
};

}  // namespace aiter_like
