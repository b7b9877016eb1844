// Records how long a block spends in a phase. Without AL_PROFILE it compiles to nothing.
#pragma once

#include "params/schedule.h"
#include "platform.h"

namespace aiter_like {

class Span {
 public:
#ifdef AL_PROFILE
  AL_DEVICE Span() : begin_(clock_ns()) {}

  // One thread of those that share the phase passes `is_recorder`.
  AL_DEVICE void end(const Profiler& profiler, Profiler::Kind kind, bool is_recorder) const {
    if (!is_recorder) return;
    const int64_t now = clock_ns();
    const auto index = atomicAdd(reinterpret_cast<unsigned long long*>(profiler.records), 1ull);
    if (index >= uint64_t(profiler.capacity)) return;
    int64_t* const record = profiler.records + 4 * (1 + index);
    record[0] = kind, record[1] = blockIdx.x, record[2] = now - (uint32_t(now) - begin_),
    record[3] = now;
  }

 private:
  uint32_t begin_;  // the clock's low word: Hopper's kernels have no register to spare
#else
  AL_DEVICE void end(const Profiler&, Profiler::Kind, bool) const {}
#endif
};

}  // namespace aiter_like
