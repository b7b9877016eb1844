// How a persistent CTA walks through the work items that plan.h gave it.
#pragma once

#include "kernels/attention/common/tile.h"

namespace aiter_like {

AL_DEVICE int first_item(const Schedule& schedule) {
  return blockIdx.x / schedule.shape.group_ctas;
}

// For a static schedule: calls `work(tile, item)` for this CTA's tiles. Kernels read the item again
// when they need it, rather than hold it in registers.
AL_DEVICE void for_each_tile(const auto& p, auto work) {
  for (int item = first_item(p.schedule); item >= 0; item = uniform(p.schedule.items[item].next)) {
    const CtaTile tile = CtaTile::read(p, item);
    if (uniform(tile.rows) > 0) work(tile, item);
  }
}

// For one thread of a CTA on a dynamic schedule: the item after those in progress, or -1.
AL_DEVICE int take_dynamic_item(const auto& p) {
  const int groups = p.schedule.shape.cta_groups, work_tile = groups + atomicAdd(p.tile_counter, 1);
  return work_tile < p.schedule.summary->work_tiles ? groups + work_tile : -1;
}

// For a whole CTA, on a schedule that may be dynamic.
struct DynamicTileScheduler {
  bool is_dynamic = false;

  // `next` is that of the item just done, and `mailbox` is in shared memory.
  AL_DEVICE int advance(const auto& p, int next, int& mailbox) {
    is_dynamic |= next == kDynamic;
    sync_block();
    if (threadIdx.x == 0) mailbox = is_dynamic ? take_dynamic_item(p) : next;
    sync_block();
    return uniform(mailbox);
  }
};

}  // namespace aiter_like
