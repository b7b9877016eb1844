// Reads the caller's own mask, for the portable GQA kernel.
#pragma once

#include "kernels/attention/common/request.h"
#include "kernels/attention/common/tile.h"
#include "params/attention.h"

namespace aiter_like {

// The threads that work on one tile: a block, or one of its waves.
template <bool kIsOneWave>
struct ThreadGroup {
  static AL_DEVICE uint32_t index() { return kIsOneWave ? lane_id() : threadIdx.x; }
  static AL_DEVICE uint32_t count() { return kIsOneWave ? kWaveSize : blockDim.x; }
  static AL_DEVICE void sync() { kIsOneWave ? sync_wave() : sync_block(); }
};

// One request's part of a custom mask. A lane reads kAtOnce entries at a time.
template <int kAtOnce>
struct RequestMask {
  int64_t start = -1;  // negative if the mask does not hold it

  // For a whole wave.
  static AL_DEVICE RequestMask find(const AttentionParams& p, const CtaTile& tile) {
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
  static AL_DEVICE bool is_last(const Requests& all, const CtaTile& tile) {
    const int64_t end = all.qo_indptr ? all.qo_indptr[all.batch] : all.batch;
    return tile.request >= 0 && tile.first_token + tile.tokens == end;
  }

  struct Place {
    int token, key;
  };

  // The loads are in flight together. The last key stands in for those after it, so the caller must
  // hide them. A request with no keys, or that the mask does not hold, has no tile to read.
  template <class PlaceOf>
  AL_DEVICE auto read(const AttentionParams& p, const CtaTile& tile, PlaceOf place_of) const {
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
  AL_DEVICE auto visible_keys(const AttentionParams& p, const CtaTile& tile, int first_row,
                              int first_key) const {
    constexpr int kAbreast = kWaveSize / 32;
    Array<uint32_t, Matrix::kLaneRows> visible{};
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
          if (at < kAbreast) visible[r] = all >> 32 * at;
        }
      }
    }
    return visible;
  }

  // A bit for each of the 32 tiles of 32 keys from `first_key` on that some query of the block
  // sees.
  template <int kWaves>
  AL_DEVICE uint32_t visible_tiles(const AttentionParams& p, const CtaTile& tile, int first_key,
                                   uint32_t (&per_wave)[kWaves]) const {
    const int last_token = tile.query(p, tile.rows - 1).token;
    const int tiles = start < 0 ? 0 : min(ceil_div(tile.key_end - first_key, 32), 32);
    const auto either = [](uint32_t a, uint32_t b) { return a | b; };
    uint32_t visible = 0;
    for (int token = tile.query(p, 0).token + ThreadGroup<kWaves == 1>::index() / 32;
         token <= last_token; token += kWaves * kWaveSize / 32) {
      AL_NO_UNROLL
      for (int first = 0; first < tiles; first += kAtOnce) {
        const auto nth = [&](int i) { return min(first + i, tiles - 1); };
        const auto entries = read(
            p, tile, [&](int i) { return Place{token, first_key + nth(i) * 32 + lane_id() % 32}; });
        AL_UNROLL
        for (int i = 0; i < kAtOnce; ++i) visible |= uint32_t{entries[i]} << nth(i);
      }
    }
    if (kWaves == 1) return wave_reduce(visible, either);
    sync_block();
    return block_reduce(visible, either, per_wave);
  }
};

}  // namespace aiter_like
