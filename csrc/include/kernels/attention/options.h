// The options that only the tiled kernel has: custom masks, and RoPE on the fly.
#pragma once

#include "kernels/attention/tile.h"
#include "kernels/rope/angles.h"
#include "kernels/softmax/request.h"

namespace aiter_like {

// The threads that work on one tile: a block, or one of its waves.
template <bool kIsOneWave>
struct Workers {
  static AL_DEVICE uint32_t index() { return kIsOneWave ? lane_id() : threadIdx.x; }
  static AL_DEVICE uint32_t count() { return kIsOneWave ? kWaveSize : blockDim.x; }
  static AL_DEVICE void sync() { kIsOneWave ? sync_wave() : sync_block(); }
};

// One request's part of a custom mask. A lane reads kAtOnce entries at a time.
template <int kAtOnce>
struct RequestMask {
  int64_t start = -1;  // negative if the mask does not hold it

  // For a whole wave.
  static AL_DEVICE RequestMask find(const AttentionParams& p, const HeadTile& tile) {
    int64_t before = 0;
    for (int request = lane_id(); request < tile.request; request += kWaveSize) {
      const auto [first_token, tokens, keys] = Request::read(p.requests, request);
      const int64_t entries = int64_t{tokens} * keys;
      before += p.mask.is_packed ? round_up(entries, 8) : entries;
    }
    before = wave_reduce(before, Sum{});
    const int64_t spare = p.mask.entries - before - int64_t{tile.tokens} * tile.keys;
    if (spare >= (p.mask.is_packed ? 8 : 1) && !p.mask.is_padded && is_last(p.requests, tile))
      p.mask.too_long.report();
    if (spare >= 0) return {before};
    p.mask.too_short.report();
    return {};
  }

  // Whether the tile's request is the last that has queries.
  static AL_DEVICE bool is_last(const Requests& all, const HeadTile& tile) {
    const int64_t end = all.qo_indptr ? all.qo_indptr[all.batch] : all.batch;
    return tile.request >= 0 && tile.first_token + tile.tokens == end;
  }

  struct Place {
    int token, key;
  };

  // The loads are in flight together. The last key stands in for those after it, so the caller must
  // hide them. A request with no keys, or that the mask does not hold, shows no tile to read.
  template <class PlaceOf>
  AL_DEVICE auto read(const AttentionParams& p, const HeadTile& tile, PlaceOf place_of) const {
    Array<int, kAtOnce> bytes, bits;
    AL_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const auto [token, key] = place_of(i);
      const int64_t at = start + int64_t{token} * tile.keys + min(key, tile.keys - 1);
      bytes[i] = p.mask.data[at >> (p.mask.is_packed ? 3 : 0)];
      bits[i] = p.mask.is_packed ? 1 << (at & 7) : 0xFF;
    }
    Array<bool, kAtOnce> entries;
    AL_UNROLL
    for (int i = 0; i < kAtOnce; ++i) entries[i] = bytes[i] & bits[i];
    return entries;
  }

  // For each of this lane's rows, a bit for each of the 32 keys from `first_key` on. The wave reads
  // a token's entries side by side, once for all of its heads.
  template <class Matrix>
  AL_DEVICE auto shown_keys(const AttentionParams& p, const HeadTile& tile, int first_row,
                            int first_key) const {
    constexpr int kAbreast = kWaveSize / 32;
    Array<uint32_t, Matrix::kLaneRows> shown{};
    const int last = tile.query(p, min(first_row + Matrix::kRows, tile.rows) - 1).token;
    AL_NO_UNROLL
    for (int token = tile.query(p, first_row).token; token <= last; token += kAtOnce * kAbreast) {
      const auto entries = read(p, tile, [&](int i) {
        return Place{min(token + i * kAbreast + lane_id() / 32, last), first_key + lane_id() % 32};
      });
      AL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const LaneMask all = ballot(entries[i]);
        AL_UNROLL
        for (int r = 0; r < Matrix::kLaneRows; ++r) {
          const uint32_t at =
              tile.query(p, first_row + Matrix::row(r)).token - token - i * kAbreast;
          if (at < kAbreast) shown[r] = all >> 32 * at;
        }
      }
    }
    return shown;
  }

  // A bit for each of the 32 tiles of 32 keys from `first_key` on that some query of the block
  // sees.
  template <int kWaves>
  AL_DEVICE uint32_t shown_tiles(const AttentionParams& p, const HeadTile& tile, int first_key,
                                 uint32_t (&per_wave)[kWaves]) const {
    const int last_token = tile.query(p, tile.rows - 1).token;
    const int tiles = start < 0 ? 0 : min(ceil_div(tile.key_end - first_key, 32), 32);
    const auto either = [](uint32_t a, uint32_t b) { return a | b; };
    uint32_t shown = 0;
    for (int token = tile.query(p, 0).token + Workers<kWaves == 1>::index() / 32;
         token <= last_token; token += kWaves * kWaveSize / 32) {
      AL_NO_UNROLL
      for (int first = 0; first < tiles; first += kAtOnce) {
        const auto nth = [&](int i) { return min(first + i, tiles - 1); };
        const auto entries = read(
            p, tile, [&](int i) { return Place{token, first_key + nth(i) * 32 + lane_id() % 32}; });
        AL_UNROLL
        for (int i = 0; i < kAtOnce; ++i) shown |= uint32_t{entries[i]} << nth(i);
      }
    }
    if (kWaves == 1) return wave_reduce(shown, either);
    sync_block();
    return block_reduce(shown, either, per_wave);
  }
};

// Rotates rows in shared memory, pairing channel n with n + kDim / 2.
template <class X, int kDim>
struct RowRotator {
  static constexpr int kPairs = 2, kTasksPerRow = kDim / 2 / kPairs;

  double turns_per_position[kDim / 2];

  // Whole turns are removed in fp64, which keeps far positions exact.
  static AL_DEVICE float cos_of_turns(double turns) {
    return ComputedAngles<X>::sin_of_turns(0.25 - fabs(turns - rint(turns)));
  }

  template <class Threads = Workers<false>>
  AL_DEVICE void prepare(const OnTheFlyRope& rope) {
    for (int pair = Threads::index(); pair < kDim / 2; pair += Threads::count()) {
      turns_per_position[pair] = exp2(pair * rope.log2_ratio) * rope.slowdown * 0.15915494309189535;
    }
  }

  template <class Threads = Workers<false>, int kPitch, class Position>
  AL_DEVICE void rotate(X (*rows)[kPitch], int count, Position position_of) const {
    AL_NO_UNROLL
    for (int task = Threads::index(); task < count * kTasksPerRow; task += Threads::count()) {
      const int row = task / kTasksPerRow, part = task % kTasksPerRow;
      const double position = position_of(row);
      Angles<kPairs> angles;
      AL_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const double turns = position * turns_per_position[part * kPairs + i];
        angles.cos[i] = cos_of_turns(turns), angles.sin[i] = cos_of_turns(turns - 0.25);
      }
      const RotaryPairs<kPairs> pairs(kDim, true, part);
      pairs.store_runs(rows[row], pairs.rotate(pairs.load_runs(rows[row]), angles));
    }
  }
};

}  // namespace aiter_like
