// The tile scheduler: gives each CTA group an even range of a batch's attention work.
//
// The work tiles are laid end to end on a timeline, each as long as its key tiles plus a fixed
// cost, and the timeline is cut into equal ranges, as in Stream-K. If cutting between work tiles
// only is nearly as even, nothing is split and nothing needs merging. Where work tiles are many and
// short, the schedule is dynamic instead: CTAs take them in order from a tile counter, which keeps
// all CTAs on the same few keys, and those in L2.
//
// One block does it all, with a thread for each request, then each work tile, then each CTA group.
// Bound by the length of one thread's chain of instructions.
#pragma once

#include "kernels/attention/common/request.h"
#include "kernels/attention/common/segments.h"
#include "kernels/common/scan.h"

namespace aiter_like {

// kIsPlain leaves out custom ranges, lists of runs and segments.
template <bool kIsPlain>
struct Plan {
  static constexpr int kThreads = kMaxCtaGroups + 1;
  static constexpr bool kStartsEarly = true;
  static constexpr int kWorkTileCost = 2;  // in key tiles: loading queries and storing results
  static constexpr int kSplitCost = 3;     // storing and merging partial results
  static constexpr int kShortRange = 32;   // idling costs an H100 less than a merge, up to here
  static constexpr int kKeysInL2 = 32768;  // of one head: 16 MiB at a width of 128

  struct Params : PlanParams {
    FastDiv token_work_tiles;  // of a request with one token
    FastDiv tile_keys;
  };

  struct Cut {
    int work_tile, key_tile;
  };

  struct Shared {
    int64_t work_tile_start[kThreads];  // if there are that few work tiles
    Cut cuts[kThreads];
    int64_t wide_sums[kThreads / kWaveSize];
    int sums[kThreads / kWaveSize];
    int is_uneven, is_late, most_splits;
  };

  // The work tiles, end to end.
  struct Timeline {
    int work_tiles;
    int64_t length;
    int64_t* start;  // [work tiles + 1]
    int work_tile_cost = kWorkTileCost;
  };

  static AL_HOST_DEVICE int work_tiles_of(const PlanParams& p, int tokens) {
    const uint32_t rows = tokens * p.requests.heads.divisor;
    return ceil_div(rows, uint32_t(p.schedule.shape.work_tile_rows())) * p.requests.head_sets;
  }

  // For requests of different numbers of work tiles.
  static AL_DEVICE int count_work_tiles(const PlanParams& p, Shared& shared) {
    int64_t work_tiles = 0;
    for (int first = 0; first < p.requests.batch + 2; first += blockDim.x) {
      const int i = first + threadIdx.x;
      const bool exists = i < p.requests.batch + 2;
      const int64_t mine =
          exists ? work_tiles_of(p, Request::as_scheduled(p.requests, i - 1).tokens) : 0;
      const auto [before, total] = block_prefix_sum(mine, shared.wide_sums);
      if (exists) p.first_work_tile[i] = work_tiles + before;
      work_tiles += total;
      sync_block();
    }
    return work_tiles < p.max_work_tiles ? work_tiles
                                         : p.max_work_tiles;  // more only after a fault
  }

  // A work tile's request, and its index among that request's work tiles.
  static AL_DEVICE FastDiv::Result find_request(const Params& p, int work_tile) {
    if (!p.requests.qo_indptr) return p.token_work_tiles.divmod(work_tile);
    const int i = first_where(1, p.requests.batch + 2,
                              [&](int j) { return p.first_work_tile[j] > work_tile; }) -
                  1;
    return {i - 1, int(work_tile - p.first_work_tile[i])};
  }

  struct WorkTilePlace {
    int head_set, first_row;
  };

  // Of a request's `index`-th work tile. Sets go side by side, as many as have room for their keys
  // in L2. A dynamic schedule starts on the last rows, which a causal mask makes the longest.
  static AL_DEVICE WorkTilePlace place_work_tile(const PlanParams& p, int index, int tokens,
                                                 int keys) {
    const int sets = p.requests.head_sets, work_tile_rows = p.schedule.shape.work_tile_rows();
    if (sets == 1 && !p.may_be_dynamic) return {0, index * work_tile_rows};
    const int per_set = ceil_div(tokens * p.requests.heads.divisor, work_tile_rows);
    const int side_by_side = min(max(kKeysInL2 / max(keys, 1), 1), sets);
    const int first_set = index / (side_by_side * per_set) * side_by_side;
    const int width = min(side_by_side, sets - first_set), rest = index - first_set * per_set;
    const int step = p.may_be_dynamic ? per_set - 1 - rest / width : rest / width;
    return {first_set + rest % width, step * work_tile_rows};
  }

  // Only after a fault is a slot another request's.
  static AL_DEVICE void take_list(const PlanParams& p, WorkItem& item) {
    const ScheduleShape& shape = p.schedule.shape;
    item.key_begin = item.key_end = 0;
    if (item.request < 0) return;
    const int slot = ListHeaders::first_slot(p.requests, shape, item.request, item.first_token) +
                     item.first_row / shape.work_tile_rows();
    const ListHeader list = p.lists.slots[slot * p.lists.sets + item.head_set % p.lists.sets];
    if (list.request == item.request) item.key_end = list.runs * kRunKeys, item.list = list.start;
  }

  // Writes each work tile as one item, linked to the next.
  static AL_DEVICE Timeline lay_out_work_tiles(const Params& p, Shared& shared) {
    const ScheduleShape& shape = p.schedule.shape;
    const Requests& all = p.requests;
    const int work_tiles =
        all.qo_indptr ? count_work_tiles(p, shared) : all.batch * p.token_work_tiles.divisor;
    Timeline timeline{work_tiles, 0,
                      work_tiles < kThreads ? shared.work_tile_start : p.work_tile_start};
    for (int first = 0; first <= work_tiles; first += blockDim.x) {
      const int work_tile = first + threadIdx.x;
      int cost = 0;
      if (work_tile < work_tiles) {
        const auto [request, index] = find_request(p, work_tile);
        const Request whole = Request::as_scheduled(all, request);
        const auto [first_token, tokens, keys] = whole;
        const int real = request < all.batch ? request : -1;
        const auto [head_set, first_row] = place_work_tile(p, index, tokens, keys);
        const auto [key_begin, key_end] = whole.work_tile_keys(
            all, real, first_row, shape.work_tile_rows(), p.may_split ? kRunKeys : shape.tile_keys);
        WorkItem item{.key_begin = key_begin,
                      .key_end = key_end,
                      .first_row = first_row,
                      .next = shape.cta_groups + work_tile + 1,
                      .request = real,
                      .first_token = first_token,
                      .tokens = tokens,
                      .keys = keys,
                      .partial = -1,
                      .head_set = head_set,
                      .digest = whole.digest(all, real)};
        if (p.lists.slots) [[unlikely]]
          take_list(p, item);
        p.schedule.items[shape.cta_groups + work_tile] = item;
        cost = kWorkTileCost + p.tile_keys.div(item.key_end - item.key_begin + shape.tile_keys - 1);
      }
      const auto [before, total] = block_prefix_sum(cost, shared.sums);
      if (work_tile <= work_tiles) timeline.start[work_tile] = timeline.length + before;
      timeline.length += total;
      sync_block();
    }
    return timeline;
  }

  // Short work tiles stay whole if they would end as soon on half of the CTA groups, at twice the
  // speed. If so, this pads each to one range and returns that; else 0.
  static AL_DEVICE int keep_whole(const PlanParams& p, Timeline& timeline, int64_t range,
                                  Shared& shared) {
    if (!p.may_idle || range > kShortRange || 2 * timeline.work_tiles > p.schedule.shape.cta_groups)
      return 0;
    const int padded = 2 * range + kSplitCost, work_tile = threadIdx.x;
    const bool is_long = work_tile < timeline.work_tiles &&
                         timeline.start[work_tile + 1] - timeline.start[work_tile] > padded;
    const bool all_fit = block_prefix_sum(int{is_long}, shared.sums).total == 0;
    if (all_fit && work_tile <= timeline.work_tiles) timeline.start[work_tile] = work_tile * padded;
    sync_block();
    return all_fit ? padded : 0;
  }

  // A few work tiles may have CTA groups to themselves. Then no CTA group starts a second item, and
  // a range may be a tile shorter too. If so, this pads each work tile to whole ranges and returns
  // that range.
  static AL_DEVICE int64_t align(const PlanParams& p, Timeline& timeline, int64_t range,
                                 Shared& shared) {
    const int cta_groups = p.schedule.shape.cta_groups, work_tile = threadIdx.x;
    if (!p.may_split || timeline.work_tiles < 2 || timeline.work_tiles > cta_groups / 4)
      return range;
    const bool are_splits_cheap =
        p.schedule.shape.has_cheap_splits;  // else one costs more than a tile
    const uint32_t longer = range, shorter = max(longer - are_splits_cheap, 1u);
    const uint32_t tiles =
        work_tile < timeline.work_tiles
            ? max(int(timeline.start[work_tile + 1] - timeline.start[work_tile]) - kWorkTileCost, 1)
            : 0;
    const int both = ceil_div(tiles, longer) << 16 | ceil_div(tiles, shorter);
    const auto [before, total] = block_prefix_sum(both, shared.sums);
    const bool fits_shorter = (total & 0xFFFF) <= cta_groups;
    if (total >> 16 <= cta_groups) {
      range = fits_shorter ? shorter : longer, timeline.work_tile_cost = 0;
      if (work_tile <= timeline.work_tiles)
        timeline.start[work_tile] = (fits_shorter ? before & 0xFFFF : before >> 16) * range;
    }
    sync_block();
    return range;
  }

  static AL_DEVICE bool can_split(const PlanParams& p) {
    return p.may_split || p.schedule.shape.log2_segment;
  }

  static AL_DEVICE bool opens_split(Cut from, Cut to) {
    return to.key_tile > 0 && !(from.work_tile == to.work_tile && from.key_tile > 0);
  }

  // Of a whole work tile's item, up to `key`.
  static AL_DEVICE int segments_before(const PlanParams& p, const WorkItem& item, int key) {
    const Segments all{p.schedule.shape.log2_segment};
    return all.index(key - 1) + 1 - all.index(item.key_begin);
  }

  // The same in partial rows, of which each segment of a split work tile has its own.
  static AL_DEVICE int rows_before(const PlanParams& p, const WorkItem& item, int key) {
    return segments_before(p, item, key) * work_tile_rows(p.requests, p.schedule.shape, item);
  }

  // Moves each cut to the nearest end of a segment, or if the results would not fit back to
  // `whole`.
  static AL_DEVICE void cut_between_segments(const Params& p, int whole, Shared& shared) {
    const ScheduleShape& shape = p.schedule.shape;
    const WorkItem* const items = p.schedule.items + shape.cta_groups;
    const Segments all{shape.log2_segment};
    Cut& mine = shared.cuts[threadIdx.x];
    if (mine.key_tile > 0) {
      const int begin = items[mine.work_tile].key_begin, end = items[mine.work_tile].key_end;
      const int key = begin + mine.key_tile * shape.tile_keys;
      const int before = max(all.begin(key), begin), after = min(all.end(key), end);
      const int nearest = key - before <= after - key ? before : after;
      mine = nearest >= end ? Cut{mine.work_tile + 1, 0}
                            : Cut{mine.work_tile, p.tile_keys.div(nearest - begin)};
    }
    sync_block();
    const Cut to = shared.cuts[min(threadIdx.x + 1, blockDim.x - 1)];
    const int rows = opens_split(mine, to)
                         ? rows_before(p, items[to.work_tile], items[to.work_tile].key_end)
                         : 0;
    if (block_prefix_sum(rows, shared.sums).total > shape.most_segment_rows()) mine = {whole, 0};
    sync_block();
  }

  // Leaves in shared.cuts[g] the point at which CTA group g starts.
  static AL_DEVICE void cut(const Params& p, const Timeline& timeline, int64_t range,
                            Shared& shared) {
    const int64_t* const start = timeline.start;
    const int64_t at = range * threadIdx.x;
    const int work_tile =
        first_where(0, timeline.work_tiles, [&](int u) { return start[u + 1] > at; });
    const bool is_past_middle =
        work_tile < timeline.work_tiles && start[work_tile] + start[work_tile + 1] < 2 * at;
    const int whole = work_tile + is_past_middle;
    shared.cuts[threadIdx.x] = {whole, 0};
    sync_block();
    if (!can_split(p)) return;
    const int64_t length =
        start[shared.cuts[min(threadIdx.x + 1, blockDim.x - 1)].work_tile] - start[whole];
    if (length > range + (range >> 5) + kSplitCost) atomicMax(&shared.is_uneven, 1);
    sync_block();
    if (!shared.is_uneven) return;
    shared.cuts[threadIdx.x] = {work_tile,
                                work_tile < timeline.work_tiles
                                    ? max(int(at - start[work_tile]) - timeline.work_tile_cost, 0)
                                    : 0};
    p.may_split ? sync_block() : cut_between_segments(p, whole, shared);
  }

  // On a dynamic schedule, a work tile starts no later than if all before it were shared evenly.
  static AL_DEVICE bool suits_dynamic(const PlanParams& p, const Timeline& timeline,
                                      Shared& shared) {
    if (!p.may_be_dynamic || !can_split(p)) return p.may_be_dynamic;
    const int cta_groups = p.schedule.shape.cta_groups;
    for (int work_tile = threadIdx.x; work_tile < timeline.work_tiles; work_tile += blockDim.x) {
      const int64_t start = timeline.start[work_tile];
      const int64_t end = (work_tile < cta_groups ? 0 : start) +
                          (timeline.start[work_tile + 1] - start) * cta_groups;
      if (end > timeline.length + timeline.length / 8 + kSplitCost * cta_groups)
        atomicMax(&shared.is_late, 1);
    }
    sync_block();
    return !shared.is_late;
  }

  static AL_DEVICE void start_dynamic(const PlanParams& p, int work_tiles) {
    const int cta_group = threadIdx.x, cta_groups = p.schedule.shape.cta_groups;
    if (cta_group == 0) *p.schedule.summary = {work_tiles, 0, 0};
    if (cta_group >= cta_groups) return;
    WorkItem first =
        cta_group < work_tiles ? p.schedule.items[cta_groups + cta_group] : WorkItem{.request = -1};
    first.next = kDynamic;
    p.schedule.items[cta_group] = first;
  }

  static AL_DEVICE void run(Params p, Shared& shared) {
    if (kIsPlain) p.requests.drop_custom_ranges(), p.lists = {}, p.schedule.shape.log2_segment = 0;
    if (p.requests.kv_lens && int(threadIdx.x) < p.requests.batch)
      expect_read(p.requests.kv_lens.at(threadIdx.x));
    wait_for_prior_grid();
    if (threadIdx.x == 0) shared.is_uneven = shared.is_late = shared.most_splits = 0;
    Timeline timeline = lay_out_work_tiles(p, shared);
    if (suits_dynamic(p, timeline, shared)) return start_dynamic(p, timeline.work_tiles);
    const uint32_t cta_groups = p.schedule.shape.cta_groups;
    const uint64_t even = ceil_div(uint64_t(timeline.length), cta_groups);
    const int whole = keep_whole(p, timeline, even, shared);
    const uint64_t range = whole ? whole : align(p, timeline, even, shared);
    cut(p, timeline, range, shared);

    // A CTA group's first item is a copy. Any later one starts its work tile, so it is changed in
    // place.
    const ScheduleShape& shape = p.schedule.shape;
    WorkItem* const whole_tiles = p.schedule.items + shape.cta_groups;
    const int cta_group = min(int(threadIdx.x), shape.cta_groups);
    const Cut from = shared.cuts[cta_group], to = shared.cuts[min(cta_group + 1, shape.cta_groups)];
    const int last_work_tile = to.key_tile > 0 ? to.work_tile : to.work_tile - 1;
    const bool is_idle = last_work_tile < from.work_tile ||
                         (from.work_tile == to.work_tile && from.key_tile == to.key_tile);
    WorkItem first{.next = -1, .request = -1}, last = first;
    if (!is_idle) first = whole_tiles[from.work_tile], last = whole_tiles[last_work_tile];

    // The n-th split work tile's split in CTA group g is partial g + n, which makes its splits
    // consecutive. With segments, `partial` counts rows.
    const bool opens = opens_split(from, to);
    const PrefixSum<int> opened = block_prefix_sum(int{opens}, shared.sums);
    int first_partial = cta_group + opened.before - 1, last_partial = first_partial + 1;
    if (shape.log2_segment) [[unlikely]] {
      sync_block();
      last_partial =
          block_prefix_sum(opens ? rows_before(p, last, last.key_end) : 0, shared.sums).before;
      if (!is_idle && from.key_tile > 0) {
        first_partial = last_partial - rows_before(p, first, first.key_end) +
                        rows_before(p, first, first.key_begin + from.key_tile * shape.tile_keys);
      }
    }
    if (!is_idle) {
      if (from.key_tile > 0) first.partial = first_partial;
      if (last_work_tile == from.work_tile) last.partial = first.partial;
      if (opens) {
        last.partial = last_partial;
        int splits = ceil_div(uint64_t(timeline.start[to.work_tile + 1]), range) - cta_group;
        if (shape.log2_segment) splits = segments_before(p, last, last.key_end);
        if (p.may_split) atomicMax(&shared.most_splits, splits);
        const int heads = p.requests.heads.divisor;
        p.schedule.merges[opened.before] = {
            (last.head_set * p.requests.tokens + last.first_token) * heads + last.first_row,
            work_tile_rows(p.requests, shape, last), last.partial, splits};
      }
      last.next = -1;
      if (to.key_tile > 0) last.key_end = last.key_begin + to.key_tile * shape.tile_keys;
      if (last_work_tile == from.work_tile) {
        first = last;
      } else {
        whole_tiles[last_work_tile] = last;
      }
      first.key_begin += from.key_tile * shape.tile_keys;
    }
    if (cta_group < shape.cta_groups) p.schedule.items[cta_group] = first;

    sync_block();
    if (threadIdx.x == 0)
      *p.schedule.summary = {timeline.work_tiles, opened.total, shared.most_splits};
  }

  static void launch(const PlanParams& p, const Stream& stream) {
    const int needed = p.max_work_tiles > p.schedule.shape.cta_groups ? p.max_work_tiles
                                                                      : p.schedule.shape.cta_groups;
    const int threads = needed < kThreads ? round_up(needed + 1, kWaveSize) : kThreads;
    launch_kernel<Plan>(
        {.x = 1, .threads = threads},
        Params{p, FastDiv::by(work_tiles_of(p, 1)), FastDiv::by(p.schedule.shape.tile_keys)},
        stream);
  }
};

}  // namespace aiter_like
