// out[t, j] = sum over heads h of weights[t, h] * relu(q[t, h] . k[j]), on matrix instructions.
//
// A block takes a tile of tokens, whose heads lie in shared memory, and a range of their keys.
// Keys go from memory straight into the registers of the vendor's `Matrix`, as its rows: a
// few lanes share as many keys, and each of them finds and finishes one. Page entries are fetched
// two turns ahead, and keys one. Bound by memory in decode, and by the matrix cores in
// prefill.
#pragma once

#include <algorithm>

#include "kernels/attention/indexer/operands.h"
#include "kernels/attention/indexer/tiles.h"
#include "kernels/common/chunk.h"
#include "params/quantize.h"

namespace aiter_like {

struct IndexerLaunch : IndexerParams {
  int block_keys;
};

template <class Kind, template <class> class MatrixOf, int kTokens, int kMostHeads,
          int kResidentBlocks>
struct PortableIndexer {
  using Params = IndexerLaunch;
  using Operands = IndexerOperands<Kind>;
  using X = Operands::Element;
  using Matrix = MatrixOf<X>;
  using Tile = TokenTile<kTokens>;

  static constexpr int kThreads = 4 * kWaveSize, kMinBlocks = kResidentBlocks;
  static constexpr int kPitch = kIndexerDim + Matrix::kPadding;
  static constexpr int kHeadGroup = Matrix::kKeys, kTerms = Matrix::kTerms;
  static constexpr int kShared = Matrix::kSharers;  // keys, among as many lanes
  static constexpr int kRuns = kIndexerDim / kShared / Operands::kRunValues;
  static constexpr int kPiece = 32 / sizeof(X);
  static constexpr int kSteps = kIndexerDim / kShared / kTerms;
  static constexpr int kMostBlockKeys = 4096, kBlocksPerUnit = 2 * kResidentBlocks;
  static_assert(kMostHeads <= kThreads);

  struct Queries {
    alignas(16) X heads[kMostHeads][kPitch];
    float half_weights[kMostHeads];
  };

  struct Shared {
    Queries of_token[kTokens];
  };

  static void launch(const IndexerParams& p, const Stream& stream) {
    const int64_t tiles = Tile::count(p), even = tiles * p.width / stream.compute_units;
    const int keys =
        std::clamp<int64_t>(round_up(even / kBlocksPerUnit, kThreads), kThreads, kMostBlockKeys);
    launch_kernel<PortableIndexer>({tiles, ceil_div(p.width, keys)}, Params{p, keys}, stream);
  }

  // Heads past the last repeat it, with a weight of 0.
  static AL_DEVICE void stage(const Params& p, Queries& queries, int token) {
    constexpr int kAtOnce = kThreads / kHeadLanes;
    const int heads = p.requests.heads.divisor, column = threadIdx.x % kHeadLanes * 8;
    const int to = column_in_pieces<kShared>(column, Operands::kRunValues, kPiece);
    const float weight =
        threadIdx.x < heads ? load_weight(p.weights.at(token, threadIdx.x), p.weights.dtype) : 0;
    AL_NO_UNROLL
    for (int first = threadIdx.x / kHeadLanes; first < round_up(heads, 64); first += 64) {
      Array<Packed<X, 8>, 64 / kAtOnce> bits;
      AL_UNROLL
      for (int i = 0; i < 64 / kAtOnce; ++i) {
        const char* const head = p.q.at(token, min(first + i * kAtOnce, heads - 1));
        bits[i] = Operands::load_query(head, column, p.q.dtype);
      }
      AL_UNROLL
      for (int i = 0; i < 64 / kAtOnce; ++i)
        store(&queries.heads[first + i * kAtOnce][to], bits[i]);
    }
    if (threadIdx.x < kMostHeads) queries.half_weights[threadIdx.x] = weight / 2;
    if constexpr (std::is_same_v<X, fp16>) {
      sync_block();
      AL_NO_UNROLL
      for (int i = threadIdx.x / kHeadLanes; i < round_up(heads, kHeadGroup); i += kAtOnce) {
        const float factor = Operands::scale_query(&queries.heads[i][to], p.q.dtype);
        if (column == 0) queries.half_weights[i] *= factor;
      }
    }
  }

  // The keys of one turn, on their way from memory.
  struct Fetched {
    Array<Array<QuantizedRun, kRuns>, kShared> quantized;
    uint32_t scales;  // one of fp32, or four of e8m0
    bool exists;

    AL_DEVICE void fetch(const Params& p, int key, PendingIndex entry) {
      const Place place = place_of(p, key, entry);
      exists = bool(place);
      // A key that does not exist reads the cache's first, and its score is not used.
      const Place at = exists ? place : Place{0, 0};
      scales = *p.scales.at<uint32_t>(at.page, at.row, 0);
      const int64_t mine = p.quantized.run_at(at.page, at.row, 0) - p.quantized.data;
      Array<int64_t, kShared> rows;
      AL_UNROLL
      for (int i = 0; i < kShared; ++i) rows[i] = shuffle(mine, Matrix::lane_of_sharer(i));
      p.is_aligned ? load_rows(p.quantized, rows, true) : load_rows(p.quantized, rows, false);
    }

    AL_DEVICE void load_rows(const QuantizedRows& all, const Array<int64_t, kShared>& rows,
                             bool is_aligned) {
      AL_UNROLL
      for (int i = 0; i < kShared; ++i) {
        AL_UNROLL
        for (int run = 0; run < kRuns; ++run) {
          const int column = (run * kShared + Matrix::sharer()) * kQuantizedRun;
          quantized[i][run] =
              load_run<QuantizedRun>(all.run_at(0, 0, column) + rows[i], is_aligned);
        }
      }
    }
  };

  using Keys = Array<Array<Packed<X, kTerms>, kSteps>, kShared>;

  // The unscaled score of this lane's own key. x + |x| is twice the relu, and keeps NaN.
  static AL_DEVICE float score(const Params& p, const Queries& queries, const Keys& keys) {
    constexpr int kRows = Matrix::kLaneRows;
    Floats<kShared> sums{};
    AL_NO_UNROLL
    for (int head = 0; head < p.requests.heads.divisor; head += kHeadGroup) {
      Array<typename Matrix::Scores, kShared / kRows> dots{};
      AL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int piece = step * kTerms / kPiece * kShared + Matrix::sharer();
        const X* const heads = &queries.heads[head][piece * kPiece + step * kTerms % kPiece];
        Array<Packed<X, kTerms>, kShared> rows;
        AL_UNROLL
        for (int i = 0; i < kShared; ++i) rows[i] = keys[i][step];
        AL_UNROLL
        for (int i = 0; i < kShared; i += kRows)
          Matrix::template add_dots<kPitch>(dots[i / kRows], &rows[i], heads);
      }
      AL_UNROLL
      for (int j = 0; j < Matrix::kLaneKeys; ++j) {
        const float half_weight = queries.half_weights[head + Matrix::lane_key() + Matrix::key(j)];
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
    const Tile tile = Tile::at(p, blockIdx.x);
    const int from = blockIdx.y * p.block_keys, to = min(from + p.block_keys, p.width);
    if (all.qo_indptr && blockIdx.x == 0 && from == 0) {  // faults in ranges that no tile found
      for (int i = threadIdx.x; i < all.batch; i += kThreads) Request::read(all, i);
    }
    Array<VisibleKeys, kTokens> visible;
    int begin = to, end = from;  // of the keys that any token sees
    AL_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const VisibleKeys whole = tile.keys_of(p, t);
      visible[t] = {uniform(max(whole.begin, from)), uniform(min(whole.end, to))};
      if (!visible[t].is_empty())
        begin = min(begin, visible[t].begin), end = max(end, visible[t].end);
      if (t >= tile.tokens || visible[t].end - visible[t].begin == to - from) continue;
      AL_NO_UNROLL
      for (int key = from + threadIdx.x; key < to; key += kThreads) {
        if (!visible[t].holds(key)) p.out.at<float>(tile.first_token + t)[key] = -kInfinity;
      }
    }
    if (end <= begin) return;

    const auto look_up = [&](int key) {
      return key < end ? look_up_page(p, tile.request_index, key) : PendingIndex{};
    };
    const int own = Matrix::sharer() * (kWaveSize / kShared) + Matrix::row(0);
    const int first = begin + wave_id() * kWaveSize;
    Fetched fetched;
    fetched.fetch(p, first + own, look_up(first + own));
    PendingIndex entry = look_up(first + own + kThreads);
    AL_NO_UNROLL
    for (int t = 0; t < min(tile.tokens, kTokens); ++t)
      stage(p, shared.of_token[t], tile.first_token + t);
    sync_block();

    AL_NO_UNROLL
    for (int key = first + own; key - own < end; key += kThreads) {
      const auto keys = bit_cast<Keys>(
          Operands::template keys<Matrix>(fetched.quantized, fetched.scales, p.quantized.dtype));
      const float scale = Operands::key_scale(fetched.scales, p.quantized.dtype);
      const bool exists = fetched.exists;
      fetched.fetch(p, key + kThreads, entry);
      entry = look_up(key + 2 * kThreads);
      AL_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        if (kTokens > 1 && visible[t].is_empty()) continue;
        const float sum = score(p, shared.of_token[t], keys);
        if (kTokens == 1 ? key < end : visible[t].holds(key))
          p.out.at<float>(tile.first_token + t)[key] = exists ? sum * scale : -kInfinity;
      }
    }
  }
};

}  // namespace aiter_like
