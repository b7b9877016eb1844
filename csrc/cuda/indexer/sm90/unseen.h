// Writes -inf wherever a token sees no key. One warp of each CTA takes part.
#pragma once

#include "kernels/attention/indexer/tiles.h"

namespace aiter_like {

AL_DEVICE void hide_keys(float* row, int begin, int end) {
  if (end <= begin) return;
  const int head = min(int(-(reinterpret_cast<uintptr_t>(row + begin) / 4) % 4), end - begin);
  const int tail = (end - begin - head) % 4;
  if (lane_id() < head) row[begin + lane_id()] = -kInfinity;
  if (lane_id() < tail) row[end - 1 - lane_id()] = -kInfinity;
  for (int key = begin + head + lane_id() * 4; key < end - tail; key += kWaveSize * 4)
    store(row + key, narrow<float>(filled<4>(-kInfinity)));
}

// A lane finds the range of one token, and the warp then fills a span of that token's row.
AL_DEVICE void hide_unseen_keys(const IndexerParams& p) {
  constexpr int kSpan = 4096;
  const int tokens = p.requests.tokens, stride = gridDim.x * kWaveSize;
  const int spans = tokens * ceil_div(p.width, kSpan);
  AL_NO_UNROLL
  for (int first = blockIdx.x; first < spans; first += stride) {
    const uint32_t mine = first + lane_id() * gridDim.x;
    const int token = mine % tokens, from = mine / tokens * kSpan;
    const VisibleKeys visible = TokenTile<1>::at(p, token).keys_of(p, 0);
    const bool hides =
        mine < spans && (visible.begin > from || visible.end < min(from + kSpan, p.width));
    for (uint32_t rest = ballot(hides); rest; rest &= rest - 1) {
      const int lane = first_lane(rest), begin = shuffle(from, lane);
      const int end = min(begin + kSpan, p.width);
      const VisibleKeys seen = shuffle(visible, lane);
      float* const row = p.out.at<float>(shuffle(token, lane));
      hide_keys(row, begin, min(seen.begin, end));
      hide_keys(row, max(seen.end, begin), end);
    }
  }
  AL_NO_UNROLL
  for (int i = blockIdx.x * kWaveSize + lane_id(); i < p.requests.batch; i += stride)
    Request::read(p.requests, i);  // faults in ranges that no token finds
}

}  // namespace aiter_like
