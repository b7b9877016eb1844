// Summarises each group of adjacent tokens by its largest score and its mass.
//
//   scores [rows, width]  ->  summaries [rows, groups]
//
// This is the only pass over a whole row that most draws need, and it spreads the row over as many
// blocks as it takes. A subwarp takes a group. Bound by memory.
#pragma once

#include "kernels/common/reduce.h"
#include "kernels/topk/score_row.h"
#include "params/sampling.h"

namespace aiter_like {

// How scores turn into weights. A score below `least()` has none, and nor has NaN.
struct Weighing {
  bool is_logits;
  float log2_scale;

  static AL_DEVICE Weighing of(const Vocabulary& vocabulary, int row) {
    constexpr float kLog2E = 1.44269504f;
    const float temperature = vocabulary.temperature[row];
    return {vocabulary.is_logits,
            temperature > 0 && temperature < kInfinity ? kLog2E / temperature : kInfinity};
  }

  AL_DEVICE float least() const { return is_logits ? -0x1.fffffep127f : 0x1p-149f; }

  // The power of two that brings probabilities up to `top` near 1. Their sums then neither overflow
  // nor lose bits as denormals, and no other bit changes.
  static AL_DEVICE int log2_unit(float top) {
    return 127 - min(max(bit_cast<int>(top), 0) >> 23, 253);
  }
  static AL_DEVICE float unit(int log2) { return bit_cast<float>(max(log2 + 127, 0) << 23); }

  // A logit weighs 1 at `top`, even if that is infinite or the temperature is 0: fminf drops the
  // NaN. An infinite probability is capped so that a row's sum stays finite.
  AL_DEVICE float operator()(float score, float top) const {
    return is_logits ? fast_exp2(fminf((score - top) * log2_scale, 0.f))
                     : fminf(score, __FLT_MAX__) * unit(log2_unit(top));
  }

  // A mass that was weighed against `old_top`, weighed against `top`, which is no less.
  AL_DEVICE float rebased(float mass, float old_top, float top) const {
    return mass * (is_logits ? (*this)(old_top, top) : unit(log2_unit(top) - log2_unit(old_top)));
  }
};

struct alignas(8) Summary {
  float top;
  float mass;  // weighed against `top`
};

// How a row is cut into groups. It depends on the width alone, and so do the bits of a result.
struct Grouping {
  static constexpr int kMaxGroups = 2048;
  static constexpr int kLanes = 4, kRuns = kMinSamplingGroup / kLanes / kRun;

  int log2_size = __builtin_ctz(kMinSamplingGroup), count;

  AL_HOST_DEVICE explicit Grouping(int width) {
    while (width > kMaxGroups << log2_size) ++log2_size;
    count = ((width - 1) >> log2_size) + 1;
  }

  // The mass is that of the scores from `threshold` up. Whole waves call this, a group to each
  // subwarp; a subwarp with nothing to do names group `count`.
  template <class Row>
  AL_DEVICE Summary summarize(const Row& row, int group, Weighing weigh, float threshold) const {
    Summary summary{-kInfinity, 0};
    AL_NO_UNROLL
    for (int done = 0; done < 1 << log2_size; done += kMinSamplingGroup) {
      Array<int, kRuns> starts;
      AL_UNROLL
      for (int r = 0; r < kRuns; ++r) {
        starts[r] = (group << log2_size) + done + (r * kLanes + threadIdx.x % kLanes) * kRun;
      }
      const auto scores = bit_cast<Floats<kRuns * kRun>>(row.load_runs(starts));
      float top = summary.top;
      AL_UNROLL
      for (int i = 0; i < kRuns * kRun; ++i) top = fmaxf(top, scores[i]);
      top = subwarp_reduce<kLanes>(top, Max{});
      float mass = weigh.rebased(summary.mass, summary.top, top);
      const auto add_all = [&](Weighing known) {
        AL_UNROLL
        for (int i = 0; i < kRuns * kRun; ++i) {
          const float weight = known(scores[i], top);
          if (scores[i] >= threshold) mass += weight;
        }
      };
      weigh.is_logits ? add_all({true, weigh.log2_scale}) : add_all({false, 0});
      summary = {top, mass};
    }
    return {summary.top, subwarp_reduce<kLanes>(summary.mass, Sum{})};
  }
};

template <class Params>
struct SummaryPlan {
  Params params;
  Grouping grouping;
  FastDiv blocks_per_row;
};

// `Source::row(params, index)` gives the row to summarise.
template <class Source, int kBlockThreads, int kResidentBlocks = 1>
struct Summarize {
  using Params = typename Source::Params;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = kResidentBlocks;
  static constexpr int kGroupsPerBlock = kThreads / Grouping::kLanes;

  // Without scratch there is nothing to do: each row's block makes its own summaries.
  static void launch(const Params& p, const Stream& stream) {
    const Vocabulary& vocabulary = Source::vocabulary(p);
    if (!vocabulary.summaries) return;
    const Grouping grouping(vocabulary.scores.width);
    const int64_t blocks = ceil_div(grouping.count, kGroupsPerBlock);
    launch_kernel<Summarize>({vocabulary.scores.count * blocks},
                             SummaryPlan<Params>{p, grouping, FastDiv::by(blocks)}, stream);
  }

  static AL_DEVICE void run(const SummaryPlan<Params>& p) {
    const Vocabulary& vocabulary = Source::vocabulary(p.params);
    const auto [index, part] = p.blocks_per_row.divmod(blockIdx.x);
    const int group = part * kGroupsPerBlock + threadIdx.x / Grouping::kLanes;
    const Weighing weigh = Weighing::of(vocabulary, index);
    const Summary summary =
        p.grouping.summarize(Source::row(p.params, index), group, weigh, weigh.least());
    if (threadIdx.x % Grouping::kLanes == 0 && group < p.grouping.count) {
      vocabulary.summaries.at<Summary>(index)[group] = summary;
    }
  }
};

struct PlainRows {
  using Params = Vocabulary;

  static AL_HOST_DEVICE const Vocabulary& vocabulary(const Params& p) { return p; }
  static AL_DEVICE ScoreRow row(const Params& p, int index) {
    return ScoreRow::of(p.scores, index);
  }
};

// Launches Summarize<PlainRows> as the vendor chooses.
void summarize_rows(const Vocabulary& vocabulary, const Stream& stream);

}  // namespace aiter_like
