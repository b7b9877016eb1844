// One row's tokens at or above a threshold, as a block sees them: summaries in shared memory, and
// the scores left where they are. Every filter only raises the threshold, which keeps ties
// together, and reads only the groups that reach it. A draw picks a group, then a token of that
// group.
//
// The whole block calls each method, and every thread gets the same answer.
#pragma once

#include "kernels/sampling/summary.h"
#include "kernels/topk/radix.h"

namespace aiter_like {

constexpr int kNoToken = -1;

struct alignas(8) Pick {
  int item;      // or kNoToken
  float before;  // the weight of the items before it
};

// The shape of a kernel that works on one Distribution a block.
struct RowKernel {
  static constexpr int kThreads = 512, kMinBlocks = 2, kMaxWaves = kThreads / kWaveSize;
  using Tiles = KeyTiles<2>;

  struct Shared {
    RadixShared<kThreads> radix;
    Summary groups[Grouping::kMaxGroups];
    int listed[Grouping::kMaxGroups], listed_count;
    float sums[kMaxWaves];
    Pick picks[kMaxWaves];
  };

  static int threads_for(const Vocabulary& vocabulary) {
    return Tiles::threads_for(vocabulary.scores.width, kThreads);
  }

  // Launched early, blocks pair up on the first compute units that the summaries leave, though each
  // could have its own. On an H100 that cost more than it saved from 16 rows up, but not at 1.
  static Stream stream_for(int rows, Stream stream) {
    stream.overlap_launch &= rows < 8 || rows > stream.compute_units;
    return stream;
  }
};

template <class Row>
class Distribution {
 public:
  // `summaries` may be null.
  AL_DEVICE Distribution(const Row& row, Weighing weigh, const Summary* summaries,
                         RowKernel::Shared& shared)
      : row_(row),
        weigh_(weigh),
        grouping_(row.length),
        shared_(shared),
        threshold_(weigh.least()) {
    float top = -kInfinity;
    summaries ? fetch(summaries) : summarize(grouping_.count, [](int i) { return i; });
    each_group([&](int g) { top = fmaxf(top, shared_.groups[g].top); });
    top_ = reduce(top, Max{});
  }

  AL_DEVICE Distribution(const Row& row, const Vocabulary& vocabulary, int index,
                         RowKernel::Shared& shared)
      : Distribution(row, Weighing::of(vocabulary, index),
                     vocabulary.summaries ? vocabulary.summaries.at<Summary>(index) : nullptr,
                     shared) {}

  AL_DEVICE float top() const { return top_; }
  AL_DEVICE float threshold() const { return threshold_; }
  AL_DEVICE bool is_empty() const { return !(top_ >= threshold_); }
  AL_DEVICE float weight(float score) const { return weigh_(score, top_); }
  AL_DEVICE float mass() { return mass_of_groups_above(-kInfinity); }

  AL_DEVICE void raise_threshold(float threshold) {
    if (!(threshold > threshold_)) return;
    threshold_ = threshold;
    summarize(list_groups_from(threshold), [&](int i) { return shared_.listed[i]; });
  }

  // True only if the scores above `score` weigh less than `limit`, or there are none. The groups
  // that hold them weigh at least as much as they do, which most often settles it with no reading.
  AL_DEVICE bool surely_within(float score, float limit) {
    return score >= top_ || mass_of_groups_above(score) < limit;
  }

  // The threshold that keeps the k largest scores.
  AL_DEVICE float threshold_of_top_k(int64_t k) {
    if (k <= 0 || k >= row_.length || is_empty()) return threshold_;
    return threshold_that_holds(k, [](uint32_t, int) { return 1u; });
  }

  // The threshold that keeps a share `p` of a row of probabilities, by weights in fixed point. They
  // are dithered by position, so that a long tail of tiny ones is not rounded away.
  AL_DEVICE float threshold_of_top_p(float p) {
    if (!(p < 1) || is_empty()) return threshold_;
    constexpr float kWhole = 0x1p30f;
    const float share = 1 / fmaxf(mass(), 0x1p-126f);
    // Only the keys of positive scores count, so the others need no branch: any number will do.
    return threshold_that_holds(fmaxf(ceilf(p * kWhole), 1), [&](uint32_t key, int position) {
      const float weight = Weighing{false, 0}(fabsf(bit_cast<float>(key)), top_);
      const float dither = (position * 0x9E3779B9u >> 8) * 0x1p-24f;
      return uint32_t(fmaf(fminf(weight * share, 1), kWhole, dither));
    });
  }

  // A token in proportion to its weight. Each level has a uniform of its own, which resolves
  // probabilities far below 2^-24.
  AL_DEVICE int draw(Floats<2> uniforms) {
    const Pick group = pick_group([&](float total) { return uniforms[0] * total; });
    return pick_token(group, [&](float total) { return uniforms[1] * total; });
  }

  // The first token at which the running sum of probabilities exceeds this share of their mass, or
  // else the last that has any.
  AL_DEVICE int locate(float share) {
    float target;
    const Pick group = pick_group([&](float total) { return target = share * total; });
    return pick_token(group, [&](float) {
      return (target - group.before) / weigh_.rebased(1, shared_.groups[group.item].top, top_);
    });
  }

 private:
  template <class F>
  AL_DEVICE void each_group(F f) const {
    AL_NO_UNROLL
    for (int g = threadIdx.x; g < grouping_.count; g += blockDim.x) f(g);
  }

  // Each thread takes the groups that `each_group` gives it, several at once.
  AL_DEVICE void fetch(const Summary* summaries) {
    constexpr int kInFlight = Grouping::kMaxGroups / RowKernel::kThreads;
    AL_NO_UNROLL
    for (int first = threadIdx.x; first < grouping_.count; first += kInFlight * blockDim.x) {
      Array<Summary, kInFlight> held;
      const auto group = [&](int i) { return first + i * int(blockDim.x); };
      AL_UNROLL
      for (int i = 0; i < kInFlight; ++i) held[i] = summaries[min(group(i), grouping_.count - 1)];
      AL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (group(i) < grouping_.count) shared_.groups[group(i)] = held[i];
      }
    }
  }

  AL_DEVICE float group_mass(int g) const {
    return weigh_.rebased(shared_.groups[g].mass, shared_.groups[g].top, top_);
  }

  // The waves, whose number is a power of two, are joined by lanes: a loop over them is slow.
  template <class Op>
  AL_DEVICE float reduce(float value, Op op) {
    const int waves = blockDim.x / kWaveSize;
    value = wave_reduce(value, op);
    if (lane_id() == 0) shared_.sums[wave_id()] = value;
    sync_block();
    value = subwarp_reduce<RowKernel::kMaxWaves>(shared_.sums[lane_id() & (waves - 1)], op, waves);
    sync_block();
    return value;
  }

  AL_DEVICE float mass_of_groups_above(float score) {
    float mass = 0;
    each_group([&](int g) { mass += shared_.groups[g].top > score ? group_mass(g) : 0; });
    return reduce(mass, Sum{});
  }

  // A radix selection by `units_of(key, position)`, which is least at position 0. If the groups'
  // tops alone hold what is wanted, the groups below those tops need not be read. If not, an extra
  // key at the threshold makes up the rest, and all are read.
  template <class UnitsOf>
  AL_DEVICE float threshold_that_holds(uint32_t wanted, UnitsOf units_of) {
    const KeyRange all{key_of(threshold_), key_of(top_)};
    const Cut of_tops = radix_select(all, wanted, shared_.radix, [&](auto count) {
      each_group([&](int g) {
        const uint32_t key = key_of(shared_.groups[g].top);
        count(key, units_of(key, 0));
      });
      if (threadIdx.x == 0) count(all.low, wanted);
    });
    const int listed = list_groups_from(score_of(of_tops.edge.low));
    RowKernel::Tiles tiles(row_, listed << grouping_.log2_size, shared_.listed,
                           grouping_.log2_size);
    const Cut cut =
        radix_select({of_tops.edge.low, all.high}, wanted, shared_.radix, [&](auto count) {
          tiles.each_key([&](uint32_t key, int at) { count(key, units_of(key, at)); });
        });
    return score_of(cut.edge.low);
  }

  // Lists the groups that reach `threshold` and empties the others. Nothing depends on the order.
  AL_DEVICE int list_groups_from(float threshold) {
    if (threadIdx.x == 0) shared_.listed_count = 0;
    sync_block();
    each_group([&](int g) {
      if (shared_.groups[g].top >= threshold) {
        shared_.listed[atomicAdd(&shared_.listed_count, 1)] = g;
      } else {
        shared_.groups[g].mass = 0;
      }
    });
    sync_block();
    return shared_.listed_count;
  }

  template <class GroupAt>
  AL_DEVICE void summarize(int count, GroupAt group_at) {
    constexpr int kLanes = Grouping::kLanes;
    AL_NO_UNROLL
    for (int first = 0; first < count; first += blockDim.x / kLanes) {
      const int i = first + threadIdx.x / kLanes;
      const int group = i < count ? group_at(i) : grouping_.count;
      const Summary summary = grouping_.summarize(row_, group, weigh_, threshold_);
      if (group < grouping_.count && threadIdx.x % kLanes == 0) shared_.groups[group] = summary;
    }
    sync_block();
  }

  // The last item with any weight whose predecessors weigh at most `target_of(total)`. However the
  // sums round, that is never an item without weight.
  template <class WeightOf, class TargetOf>
  AL_DEVICE Pick pick(int count, WeightOf weight_of, TargetOf target_of) {
    const int each = (count + blockDim.x - 1) >> (31 - __clz(blockDim.x));
    const int first = threadIdx.x * each, end = min(first + each, count);
    float mine = 0;
    AL_NO_UNROLL
    for (int i = first; i < end; ++i) mine += weight_of(i);
    auto [before, total] = block_prefix_sum(mine, shared_.sums);
    const float target = target_of(total);
    Pick best{kNoToken, 0};
    AL_NO_UNROLL
    for (int i = first; i < end && before <= target; ++i) {
      const float weight = weight_of(i);
      if (weight > 0) best = {i, before};
      before += weight;
    }
    const LaneMask lanes = ballot(best.item != kNoToken);
    if (lanes >> lane_id() == 1 || (lanes == 0 && lane_id() == 0)) shared_.picks[wave_id()] = best;
    sync_block();
    // Lane i looks at the i-th wave from the end.
    const int wave = int(blockDim.x) / kWaveSize - 1 - lane_id();
    best = shared_.picks[max(wave, 0)];
    return shuffle(best, max(first_lane(ballot(best.item != kNoToken)), 0));
  }

  template <class TargetOf>
  AL_DEVICE Pick pick_group(TargetOf target_of) {
    return pick(grouping_.count, [&](int g) { return group_mass(g); }, target_of);
  }

  template <class TargetOf>
  AL_DEVICE int pick_token(Pick group, TargetOf target_of) {
    if (group.item == kNoToken) return kNoToken;
    const int start = group.item << grouping_.log2_size;
    const float top = shared_.groups[group.item].top;
    const auto weight_of = [&](int i) {
      const float score = row_[start + i];
      return score >= threshold_ ? weigh_(score, top) : 0;
    };
    const int count = min(1 << grouping_.log2_size, row_.length - start);
    const int item = pick(count, weight_of, target_of).item;
    return item == kNoToken ? kNoToken : start + item;
  }

  Row row_;
  Weighing weigh_;
  Grouping grouping_;
  RowKernel::Shared& shared_;
  float threshold_, top_;
};

}  // namespace aiter_like
