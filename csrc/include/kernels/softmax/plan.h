// Cuts a batch's attention work into one even share for each gang of blocks.
//
// The units are laid end to end, each as long as its key tiles plus a fixed cost, and that line is
// cut. If cutting between units only is nearly as even, nothing is split and nothing needs merging.
// Where units are many and short, gangs instead take them from a queue, which keeps all gangs on
// the same few keys, and those in L2.
//
// One block does it all, with a thread for each request, then each unit, then each gang. Bound by
// the length of one thread's chain of instructions.
#pragma once

#include "kernels/common/scan.h"
#include "kernels/softmax/request.h"
#include "signals.h"

namespace aiter_like {

struct Plan {
  static constexpr int kThreads = kMaxGangs + 1;
  static constexpr bool kStartsEarly = true;
  static constexpr int kUnitCost = 2;        // in key tiles: loading queries and storing results
  static constexpr int kSplitCost = 3;       // storing and merging partial results
  static constexpr int kShortShare = 32;     // idling costs an H100 less than a merge, up to here
  static constexpr int kKeysInL2 = 32768;    // of one head: 16 MiB at a width of 128
  static constexpr int kPartAlignment = 64;  // of a fixed part: every kernel's tile divides it
  static constexpr int kKeyAlignment = 32;   // of the start of a unit's window

  struct Params : PlanParams {
    FastDiv token_units;  // of a request with one token
    FastDiv tile_keys;
  };

  struct Cut {
    int unit, tile;
  };

  struct Shared {
    int64_t unit_start[kThreads];  // if there are that few units
    Cut cuts[kThreads];
    int64_t wide_sums[kThreads / kWaveSize];
    int sums[kThreads / kWaveSize];
    int is_uneven, is_late, most_parts;
  };

  // The units, end to end.
  struct Line {
    int units;
    int64_t length;
    int64_t* start;  // [units + 1]
    int unit_cost = kUnitCost;
  };

  // The first index in [begin, end] at which `holds` does; it is taken to hold at `end`.
  template <class Predicate>
  static AL_DEVICE int first_where(int begin, int end, Predicate holds) {
    while (begin < end) {
      const int middle = begin + (end - begin) / 2;
      holds(middle) ? end = middle : begin = middle + 1;
    }
    return begin;
  }

  static AL_HOST_DEVICE int units_of(const PlanParams& p, int tokens) {
    const uint32_t rows = tokens * p.requests.heads.divisor;
    return ceil_div(rows, uint32_t(p.schedule.shape.unit_rows())) * p.requests.head_sets;
  }

  // Where the keys of a unit begin, if its first token stands at this key.
  static AL_DEVICE int window_begin(const Requests& all, int position) {
    if (all.window_left < 0 || position < all.window_left) return 0;
    return (position - all.window_left) / kKeyAlignment * kKeyAlignment;
  }

  // Each fixed part is a unit.
  static AL_DEVICE int fixed_parts(const PlanParams& p, int tokens, int keys) {
    const int most = p.schedule.shape.fixed_parts;
    if (most == 1 || tokens != 1) return 1;
    const int seen = keys - window_begin(p.requests, keys - 1);
    if (seen <= p.schedule.shape.uncut_keys) return 1;
    return min(max(ceil_div(seen, kFixedPartKeys), 2), most);
  }

  static AL_DEVICE bool are_requests_alike(const PlanParams& p) {
    return !p.requests.qo_indptr && p.schedule.shape.fixed_parts == 1;
  }

  // For requests of different numbers of units. It also lists the fixed parts for merging.
  static AL_DEVICE int count_units(const PlanParams& p, Shared& shared) {
    int64_t units = 0;
    for (int first = 0; first < p.requests.batch + 2; first += blockDim.x) {
      const int i = first + threadIdx.x;
      const bool exists = i < p.requests.batch + 2;
      const auto [first_token, tokens, keys] =
          exists ? Request::as_scheduled(p.requests, i - 1) : Request{};
      const int parts = fixed_parts(p, tokens, keys), most = p.schedule.shape.fixed_parts;
      if (most > 1 && i > 0 && i <= p.requests.batch) {
        const int heads = p.requests.heads.divisor, sets = p.requests.head_sets;
        for (int set = 0, at = (i - 1) * sets; set < sets; ++set, ++at) {
          p.schedule.merges[at] = {(set * p.requests.tokens + first_token) * heads,
                                   parts > 1 ? heads : 0, at * most, parts};
        }
      }
      const int64_t mine = units_of(p, tokens) * parts;
      const auto [before, total] = block_prefix_sum(mine, shared.wide_sums);
      if (exists) p.first_unit[i] = units + before;
      units += total;
      sync_block();
    }
    return units < p.max_units ? units : p.max_units;  // more only after a fault
  }

  // A unit's request, and its index among that request's units.
  static AL_DEVICE FastDiv::Result find_request(const Params& p, int unit) {
    if (are_requests_alike(p)) return p.token_units.divmod(unit);
    const int i =
        first_where(1, p.requests.batch + 2, [&](int j) { return p.first_unit[j] > unit; }) - 1;
    return {i - 1, int(unit - p.first_unit[i])};
  }

  struct UnitPlace {
    int head_set, first_row;
  };

  // Of a request's `index`-th unit. Sets go side by side, as many as have room for their keys in
  // L2. A queue starts on the last rows, which a causal mask makes the longest.
  static AL_DEVICE UnitPlace place_unit(const PlanParams& p, int index, int tokens, int keys) {
    const int sets = p.requests.head_sets, unit_rows = p.schedule.shape.unit_rows();
    if (sets == 1 && !p.may_queue) return {0, index * unit_rows};
    const int per_set = ceil_div(tokens * p.requests.heads.divisor, unit_rows);
    const int abreast = min(max(kKeysInL2 / max(keys, 1), 1), sets);
    const int first_set = index / (abreast * per_set) * abreast;
    const int width = min(abreast, sets - first_set), rest = index - first_set * per_set;
    const int step = p.may_queue ? per_set - 1 - rest / width : rest / width;
    return {first_set + rest % width, step * unit_rows};
  }

  // Writes each unit as one item, linked to the next.
  static AL_DEVICE Line lay_out_units(const Params& p, Shared& shared) {
    const ScheduleShape& shape = p.schedule.shape;
    const Requests& all = p.requests;
    const int units =
        are_requests_alike(p) ? all.batch * p.token_units.divisor : count_units(p, shared);
    Line line{units, 0, units < kThreads ? shared.unit_start : p.unit_start};
    for (int first = 0; first <= units; first += blockDim.x) {
      const int unit = first + threadIdx.x;
      int cost = 0;
      if (unit < units) {
        const auto [request, index] = find_request(p, unit);
        const auto [first_token, tokens, keys] = Request::as_scheduled(all, request);
        const int parts = fixed_parts(p, tokens, keys);
        const auto [head_set, first_row] =
            parts > 1 ? UnitPlace{index / parts, 0} : place_unit(p, index, tokens, keys);
        const int later_tokens =
            max(tokens - 1 - all.heads.div(first_row + shape.unit_rows() - 1), 0);
        const int key_end = all.causal ? max(keys - later_tokens, 0) : keys;
        const int key_begin = window_begin(all, keys - tokens + all.heads.div(first_row));
        WorkItem item{.key_begin = key_begin,
                      .key_end = key_end,
                      .first_row = first_row,
                      .next = shape.gangs + unit + 1,
                      .request = request < all.batch ? request : -1,
                      .first_token = first_token,
                      .tokens = tokens,
                      .keys = keys,
                      .partial = -1,
                      .head_set = head_set};
        if (parts > 1) [[unlikely]] {
          const int part = index - head_set * parts;
          const int each = round_up(ceil_div(keys - key_begin, parts), kPartAlignment);
          item.key_begin += part * each, item.key_end = min(item.key_begin + each, keys);
          item.partial = (request * all.head_sets + head_set) * shape.fixed_parts + part;
        }
        p.schedule.items[shape.gangs + unit] = item;
        cost = kUnitCost + p.tile_keys.div(item.key_end - item.key_begin + shape.tile_keys - 1);
      }
      const auto [before, total] = block_prefix_sum(cost, shared.sums);
      if (unit <= units) line.start[unit] = line.length + before;
      line.length += total;
      sync_block();
    }
    return line;
  }

  // Short units stay whole if they would end as soon on half of the gangs, at twice the speed. If
  // so, this pads each to one share and returns that; else 0.
  static AL_DEVICE int keep_whole(const PlanParams& p, Line& line, int64_t share, Shared& shared) {
    if (!p.may_idle || share > kShortShare || 2 * line.units > p.schedule.shape.gangs) return 0;
    const int padded = 2 * share + kSplitCost, unit = threadIdx.x;
    const bool is_long = unit < line.units && line.start[unit + 1] - line.start[unit] > padded;
    const bool all_fit = block_prefix_sum(int{is_long}, shared.sums).total == 0;
    if (all_fit && unit <= line.units) line.start[unit] = unit * padded;
    sync_block();
    return all_fit ? padded : 0;
  }

  // A few units may have gangs to themselves. Then no gang starts a second item, and a share may be
  // a tile shorter too. If so, this pads each unit to whole shares and returns that share.
  static AL_DEVICE int64_t align(const PlanParams& p, Line& line, int64_t share, Shared& shared) {
    const int gangs = p.schedule.shape.gangs, unit = threadIdx.x;
    if (!p.may_split || line.units < 2 || line.units > gangs / 4) return share;
    const bool are_parts_cheap = p.schedule.shape.is_narrow;  // else one costs more than a tile
    const uint32_t longer = share, shorter = max(longer - are_parts_cheap, 1u);
    const uint32_t tiles =
        unit < line.units ? max(int(line.start[unit + 1] - line.start[unit]) - kUnitCost, 1) : 0;
    const int both = ceil_div(tiles, longer) << 16 | ceil_div(tiles, shorter);
    const auto [before, total] = block_prefix_sum(both, shared.sums);
    const bool fits_shorter = (total & 0xFFFF) <= gangs;
    if (total >> 16 <= gangs) {
      share = fits_shorter ? shorter : longer, line.unit_cost = 0;
      if (unit <= line.units)
        line.start[unit] = (fits_shorter ? before & 0xFFFF : before >> 16) * share;
    }
    sync_block();
    return share;
  }

  // Leaves in shared.cuts[g] the point at which gang g starts.
  static AL_DEVICE void cut(const PlanParams& p, const Line& line, int64_t share, Shared& shared) {
    const int64_t* const start = line.start;
    const int64_t at = share * threadIdx.x;
    const int unit = first_where(0, line.units, [&](int u) { return start[u + 1] > at; });
    const bool is_past_middle = unit < line.units && start[unit] + start[unit + 1] < 2 * at;
    const int whole = unit + is_past_middle;
    shared.cuts[threadIdx.x] = {whole, 0};
    sync_block();
    if (!p.may_split) return;
    const int64_t length =
        start[shared.cuts[min(threadIdx.x + 1, blockDim.x - 1)].unit] - start[whole];
    if (length > share + (share >> 5) + kSplitCost) atomicMax(&shared.is_uneven, 1);
    sync_block();
    if (!shared.is_uneven) return;
    shared.cuts[threadIdx.x] = {
        unit, unit < line.units ? max(int(at - start[unit]) - line.unit_cost, 0) : 0};
    sync_block();
  }

  // In a queue, a unit starts no later than if all before it were shared evenly.
  static AL_DEVICE bool suits_queue(const PlanParams& p, const Line& line, Shared& shared) {
    if (!p.may_queue || !p.may_split) return p.may_queue;
    const int gangs = p.schedule.shape.gangs;
    for (int unit = threadIdx.x; unit < line.units; unit += blockDim.x) {
      const int64_t start = line.start[unit];
      const int64_t end = (unit < gangs ? 0 : start) + (line.start[unit + 1] - start) * gangs;
      if (end > line.length + line.length / 8 + kSplitCost * gangs) atomicMax(&shared.is_late, 1);
    }
    sync_block();
    return !shared.is_late;
  }

  static AL_DEVICE void start_queue(const PlanParams& p, int units) {
    const int gang = threadIdx.x, gangs = p.schedule.shape.gangs;
    if (gang == 0) *p.schedule.summary = {units, 0, 0};
    if (gang >= gangs) return;
    WorkItem first = gang < units ? p.schedule.items[gangs + gang] : WorkItem{.request = -1};
    first.next = kFromQueue;
    p.schedule.items[gang] = first;
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    if (p.requests.kv_lens && int(threadIdx.x) < p.requests.batch)
      expect_read(p.requests.kv_lens.at(threadIdx.x));
    await_kernel_before();
    if (threadIdx.x == 0) shared.is_uneven = shared.is_late = shared.most_parts = 0;
    Line line = lay_out_units(p, shared);
    if (suits_queue(p, line, shared)) return start_queue(p, line.units);
    const uint32_t gangs = p.schedule.shape.gangs;
    const uint64_t even = ceil_div(uint64_t(line.length), gangs);
    const int whole = keep_whole(p, line, even, shared);
    const uint64_t share = whole ? whole : align(p, line, even, shared);
    cut(p, line, share, shared);

    // A gang's first item is a copy. Any later one starts its unit, so it is changed in place.
    const ScheduleShape& shape = p.schedule.shape;
    WorkItem* const whole_units = p.schedule.items + shape.gangs;
    const int gang = min(int(threadIdx.x), shape.gangs);
    const Cut from = shared.cuts[gang], to = shared.cuts[min(gang + 1, shape.gangs)];
    const int last_unit = to.tile > 0 ? to.unit : to.unit - 1;
    const bool is_idle = last_unit < from.unit || (from.unit == to.unit && from.tile == to.tile);
    WorkItem first = is_idle ? WorkItem{.next = -1, .request = -1} : whole_units[from.unit];

    // The n-th split unit's part in gang g is partial g + n, which makes its parts consecutive.
    const bool opens_split = to.tile > 0 && !(from.unit == to.unit && from.tile > 0);
    const PrefixSum<int> splits = block_prefix_sum(int{opens_split}, shared.sums);
    if (!is_idle) {
      if (from.tile > 0) first.partial = gang + splits.before - 1;
      WorkItem last = last_unit == from.unit ? first : whole_units[last_unit];
      last.next = -1;
      if (to.tile > 0) last.key_end = last.key_begin + to.tile * shape.tile_keys;
      if (opens_split) {
        last.partial = gang + splits.before;
        const int parts = ceil_div(uint64_t(line.start[to.unit + 1]), share) - gang;
        atomicMax(&shared.most_parts, parts);
        const int heads = p.requests.heads.divisor;
        p.schedule.merges[splits.before] = {
            (last.head_set * p.requests.tokens + last.first_token) * heads + last.first_row,
            min(last.tokens * heads - last.first_row, shape.unit_rows()), last.partial, parts};
      }
      if (last_unit == from.unit) {
        first = last;
      } else {
        whole_units[last_unit] = last;
      }
      first.key_begin += from.tile * shape.tile_keys;
    }
    if (gang < shape.gangs) p.schedule.items[gang] = first;

    sync_block();
    if (threadIdx.x > 0) return;
    *p.schedule.summary = shape.fixed_parts > 1
                              ? MergeSummary{line.units, p.requests.sets_in_batch(), 0}
                              : MergeSummary{line.units, splits.total, shared.most_parts};
  }

  static void launch(const PlanParams& p, const Stream& stream) {
    const int needed = p.max_units > p.schedule.shape.gangs ? p.max_units : p.schedule.shape.gangs;
    const int threads = needed < kThreads ? round_up(needed + 1, kWaveSize) : kThreads;
    launch_kernel<Plan>(
        {.x = 1, .threads = threads},
        Params{p, FastDiv::by(units_of(p, 1)), FastDiv::by(p.schedule.shape.tile_keys)}, stream);
  }
};

}  // namespace aiter_like
