// out[t, j] = sum over heads h of weights[t, h] * relu(q[t, h] . k[j]), on matrix instructions.
//
// A block takes one token and a range of its keys. The token's heads lie in shared memory as fp16,
// each scaled by a power of two that its weight takes back. Codes go from memory straight into the
// registers of the vendor's `Matrix`, as its rows: a few lanes share as many keys, and each of them
// finds and finishes one. Page entries are fetched two turns ahead, and codes one. Bound by memory
// in decode, and by the matrix cores where tokens share their keys.
#pragma once

#include <algorithm>

#include "kernels/attention/indexer/inputs.h"
#include "kernels/common/fp8.h"
#include "kernels/common/reduce.h"
#include "kernels/quantize/runs.h"
#include "matrix.h"

namespace aiter_like {

struct IndexerLaunch : IndexerParams {
  int block_keys;
};

template <class Matrix, int kMostHeads, int kResidentBlocks>
struct IndexerScores {
  using Params = IndexerLaunch;
  using Run = Packed<fp8, kCodeRun>;

  static constexpr int kThreads = 4 * kWaveSize, kMinBlocks = kResidentBlocks;
  static constexpr int kPitch = kIndexerDim + Matrix::kPadding;
  static constexpr int kHeadGroup = Matrix::kKeys;
  static constexpr int kShared = Matrix::kSharers;  // keys, among as many lanes
  static constexpr int kRuns = kIndexerDim / kShared / kCodeRun, kSteps = 2 * kRuns;
  static constexpr int kMostBlockKeys = 4096, kBlocksPerUnit = 2 * kResidentBlocks;
  static_assert(kMostHeads <= kThreads);

  struct Shared {
    alignas(16) fp16 heads[kMostHeads][kPitch];
    float half_weights[kThreads];
  };

  static void launch(const IndexerParams& p, const Stream& stream) {
    const int64_t even = int64_t{p.requests.tokens} * p.width / stream.compute_units;
    const int keys =
        std::clamp<int64_t>(round_up(even / kBlocksPerUnit, kThreads), kThreads, kMostBlockKeys);
    launch_kernel<IndexerScores>({p.requests.tokens, ceil_div(p.width, keys)}, Params{p, keys},
                                 stream);
  }

  static AL_DEVICE Floats<8> query_values(const Packed<fp16, 8>& bits, DType dtype) {
    if (is_fp8(dtype)) return from_e4m3(Packed<fp8, 8>{bits.word[0], bits.word[1]}, dtype);
    return dtype == DType::kF16 ? widen(bits) : widen(bit_cast<Packed<bf16, 8>>(bits));
  }

  // 16 lanes take a head: first as it is, so that the loads overlap, and then scaled. Its largest
  // value lands between 2^14 and 2^15, so fp16 holds a bf16 head exactly down to 2^-31 of that.
  static AL_DEVICE void stage_heads(const Params& p, Shared& shared, int token) {
    constexpr int kLanes = kIndexerDim / 8, kAtOnce = kThreads / kLanes;
    const int heads = p.requests.heads.divisor, column = threadIdx.x % kLanes * 8;
    const float weight = threadIdx.x < heads ? load_weight(p.weights, token, threadIdx.x) : 0;
    AL_NO_UNROLL
    for (int first = threadIdx.x / kLanes; first < round_up(heads, 64); first += 64) {
      Array<Packed<fp16, 8>, 64 / kAtOnce> bits{};
      AL_UNROLL
      for (int i = 0; i < 64 / kAtOnce; ++i) {
        const char* const row = p.q.at(token, min(first + i * kAtOnce, heads - 1));
        if (is_fp8(p.q.dtype)) {
          const auto codes = load<8>(reinterpret_cast<const fp8*>(row) + column);
          bits[i] = {codes.word[0], codes.word[1]};
        } else {
          bits[i] = load<8>(reinterpret_cast<const fp16*>(row) + column);
        }
      }
      AL_UNROLL
      for (int i = 0; i < 64 / kAtOnce; ++i)
        store(&shared.heads[first + i * kAtOnce][column], bits[i]);
    }
    shared.half_weights[threadIdx.x] = weight;
    sync_block();
    AL_NO_UNROLL
    for (int head = threadIdx.x / kLanes; head < round_up(heads, kHeadGroup); head += kAtOnce) {
      fp16* const mine = &shared.heads[head][column];
      const Floats<8> values = query_values(load<8>(mine), p.q.dtype);
      const uint32_t top = bit_cast<uint32_t>(team_reduce<kLanes>(max_abs(values), Max{}));
      const int shift = min(14 + 127 - int(top >> 23), 100);
      store(mine, narrow<fp16>(values * power_of_two(shift)));
      if (column == 0) shared.half_weights[head] *= power_of_two(-shift - 1);
    }
  }

  // The keys of one turn, on their way from memory.
  struct Fetched {
    Array<Array<Run, kRuns>, kShared> codes;
    float scale;
    bool exists;

    static AL_DEVICE int column(int run) { return (run * kShared + Matrix::sharer()) * kCodeRun; }

    AL_DEVICE void fetch(const Params& p, int key, PendingIndex entry) {
      const Place place = place_of(p, key, entry);
      exists = bool(place);
      // A key that does not exist reads the cache's first, and its score is not used.
      const Place at = exists ? place : Place{0, 0};
      scale = *p.scales.at<float>(at.page, at.row, 0);
      const int64_t mine = p.codes.run_at(at.page, at.row, 0) - p.codes.data;
      Array<int64_t, kShared> rows;
      AL_UNROLL
      for (int i = 0; i < kShared; ++i) rows[i] = shuffle(mine, Matrix::lane_of_sharer(i));
      p.is_aligned ? load_rows(p.codes, rows, true) : load_rows(p.codes, rows, false);
    }

    AL_DEVICE void load_rows(const CodeRows& all, const Array<int64_t, kShared>& rows,
                             bool is_aligned) {
      AL_UNROLL
      for (int i = 0; i < kShared; ++i) {
        AL_UNROLL
        for (int run = 0; run < kRuns; ++run)
          codes[i][run] = load_run<Run>(all.run_at(0, 0, column(run)) + rows[i], is_aligned);
      }
    }
  };

  using Keys = Array<Array<Packed<fp16, 8>, kShared>, kSteps>;

  template <class Convert>
  static AL_DEVICE Keys converted(const Fetched& fetched, Convert convert) {
    Keys keys;
    AL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      AL_UNROLL
      for (int i = 0; i < kShared; ++i) {
        const uint32_t* const words = fetched.codes[i][step / 2].word + step % 2 * 2;
        keys[step][i] = bit_cast<Packed<fp16, 8>>(
            Array<Packed<fp16, 4>, 2>{convert(words[0]), convert(words[1])});
      }
    }
    return keys;
  }

  // For a flavour that the GPU cannot convert: two codes, in bytes 1 and 3, moved into the fields
  // of fp16 with no change of bias. That divides them by `foreign_factor`.
  static AL_DEVICE uint32_t shifted_pair(uint32_t codes, bool is_fnuz) {
    const uint32_t signs = codes & 0x80008000, rest = codes >> 1 & 0x3F803F80;
    const uint32_t is_nan =
        is_fnuz ? (0x40004000 - rest) & signs >> 1 : (rest + 0x00800080) & 0x40004000;
    return signs | rest | (is_nan >> 9) * 0x3F0;
  }

  static AL_DEVICE float foreign_factor(DType dtype) {
    return dtype == kNativeE4M3 ? 1 : power_of_two(15 - fp8_format(dtype).bias);
  }

  static AL_DEVICE Keys to_fp16(const Fetched& fetched, DType dtype) {
    if (dtype == kNativeE4M3)
      return converted(fetched, [](uint32_t w) { return native_e4m3_to_fp16(w); });
    const bool is_fnuz =
        kNativeE4M3 == DType::kOther ? dtype == DType::kE4M3Fnuz : kNativeE4M3 == DType::kE4M3;
    return converted(fetched, [=](uint32_t w) {
      return Packed<fp16, 4>{shifted_pair((w << 8 & 0xFF00) | (w << 16 & 0xFF000000), is_fnuz),
                             shifted_pair((w >> 8 & 0xFF00) | (w & 0xFF000000), is_fnuz)};
    });
  }

  // The unscaled score of this lane's own key. x + |x| is twice the relu, and keeps NaN.
  static AL_DEVICE float score(const Params& p, const Shared& shared, const Keys& keys) {
    constexpr int kRows = Matrix::kLaneRows;
    Floats<kShared> sums{};
    AL_NO_UNROLL
    for (int head = 0; head < p.requests.heads.divisor; head += kHeadGroup) {
      Array<typename Matrix::Scores, kShared / kRows> dots{};
      AL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const fp16* const heads = &shared.heads[head][Fetched::column(step / 2) + step % 2 * 8];
        AL_UNROLL
        for (int i = 0; i < kShared; i += kRows)
          Matrix::template add_dots<kPitch>(dots[i / kRows], &keys[step][i], heads);
      }
      AL_UNROLL
      for (int j = 0; j < Matrix::kLaneKeys; ++j) {
        const float half_weight = shared.half_weights[head + Matrix::lane_key() + Matrix::key(j)];
        AL_UNROLL
        for (int i = 0; i < kShared; ++i) {
          const float dot = dots[i / kRows][i % kRows][j];
          sums[i] = fmaf(dot + fabsf(dot), half_weight, sums[i]);
        }
      }
    }
    float mine = 0;
    AL_UNROLL
    for (int i = 0; i < kShared; ++i) {
      const float sum = Matrix::row_reduce(sums[i], Sum{});
      if (i == Matrix::sharer()) mine = sum;
    }
    return mine;
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const Requests& all = p.requests;
    const int token = blockIdx.x, from = blockIdx.y * p.block_keys;
    const int end = min(from + p.block_keys, p.width);
    const VisibleKeys visible = VisibleKeys::of(p, token);
    const int begin = max(visible.begin, from), seen = min(visible.end, end);
    float* const out = p.out.at<float>(token);

    if (all.qo_indptr && token == 0 && from == 0) {  // faults in ranges that no token found
      for (int i = threadIdx.x; i < all.batch; i += kThreads) Request::read(all, i);
    }
    for (int key = from + threadIdx.x; key < end; key += kThreads) {
      if (!visible.holds(key)) out[key] = -kInfinity;
    }
    if (seen <= begin) return;

    const auto look_up = [&](int key) {
      return key < seen ? look_up_page(p, visible.request, key) : PendingIndex{};
    };
    const int own = Matrix::sharer() * (kWaveSize / kShared) + Matrix::row(0);
    const int first = begin + wave_id() * kWaveSize;
    Fetched fetched;
    fetched.fetch(p, first + own, look_up(first + own));
    PendingIndex entry = look_up(first + own + kThreads);
    stage_heads(p, shared, token);
    sync_block();

    AL_NO_UNROLL
    for (int key = first + own; key - own < seen; key += kThreads) {
      const Keys keys = to_fp16(fetched, p.codes.dtype);
      const float scale = fetched.scale * foreign_factor(p.codes.dtype);
      const bool exists = fetched.exists;
      fetched.fetch(p, key + kThreads, entry);
      entry = look_up(key + 2 * kThreads);
      const float sum = score(p, shared, keys);
      if (key < seen) out[key] = exists ? sum * scale : -kInfinity;
    }
  }
};

}  // namespace aiter_like
