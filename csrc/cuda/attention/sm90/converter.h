// The warpgroup of Hopper's prefill that makes fp16 of fp8 and NVFP4 tiles and of bf16 queries, in
// place, between the producer and the consumers. Each of its warps takes a quarter of a tile's
// rows.
#pragma once

#include <ptx/packed.h>
#include <ptx/words.h>

#include "attention/sm90/shared.h"
#include "kernels/common/fp4.h"

namespace aiter_like {

template <class Policy, class Shared>
class Sm90PrefillConverter {
 public:
  AL_DEVICE Sm90PrefillConverter(const AttentionParams& p, Shared& shared)
      : p_(p), shared_(shared) {}

  // In the order in which they land and are needed.
  AL_DEVICE void run() {
    for (uint32_t flags = KeyTile::kIsLast, steps = 0; !(flags & KeyTile::kIsEnd); ++steps) {
      const auto keys = after<Shared::kKeyStages>(steps);
      const auto values = after<Shared::kValueStages>(steps);
      const bool has_queries = Shared::kConvertsQueries && flags & KeyTile::kIsLast;
      if (Shared::kHasMoreValues && !widen_values(values, steps > 0)) return;
      if (has_queries) convert_queries();
      if constexpr (Shared::Keys::kIsWidened) {
        TileBarriers& barriers = shared_.keys_barriers[keys.stage];
        barriers.landed.wait(keys.parity);
        flags = read_metadata(&shared_.key_tiles[keys.stage].flags);
        if (!(flags & KeyTile::kIsEnd)) widen(shared_.keys[keys.stage], keys.stage);
        arrive(barriers.full);
      }
      if (!Shared::kHasMoreValues && !widen_values(values, steps > 0)) return;
      if (has_queries && Shared::kQueryTiles > 1) convert_queries();
    }
  }

 private:
  static constexpr int kWarpKeys = Shared::kKeys / 4, kSideBySide = kWaveSize / kWarpKeys;

  // One count takes fewer registers than two rings' states.
  template <int kStages>
  static AL_DEVICE PipelineState<kStages> after(uint32_t steps) {
    return {steps % kStages, steps / kStages % 2};
  }

  // Returns false at the end, if there are no keys to say so.
  AL_DEVICE bool widen_values(PipelineState<Shared::kValueStages> at, bool exist) const {
    shared_.values_barriers[at.stage].landed.wait(at.parity);
    if (!Shared::Keys::kIsWidened && exist &&
        read_metadata(&shared_.value_flags[at.stage]) & KeyTile::kIsEnd)
      return false;
    if (exist) widen(shared_.values[at.stage], Shared::kKeyStages + at.stage);
    arrive(shared_.values_barriers[at.stage].full);
    return true;
  }

  // A lane fills its own row of one subtile from 64 bytes, so any 8 lanes cover all banks. Going
  // from left to right, it overwrites only what has been read. Spare lanes repeat the last.
  template <class Tile>
  AL_DEVICE void widen(Tile& tile, int scales) const {
    const uint32_t lane = ptx::opaque(threadIdx.x) % kWaveSize;
    const uint32_t mine =
        tile.address() + SmemTileSw128::offset(warp_ * kWarpKeys + lane % kWarpKeys, 0);
    if constexpr (Shared::kHasNvfp4) {
      if (Policy::Format::is_nvfp4(p_)) return widen_nvfp4<Tile>(mine, shared_.scales[scales]);
    }
    AL_NO_UNROLL
    for (int first = 0; first < Tile::kSubtiles; first += kSideBySide) {
      const uint32_t subtile = min(first + lane / kWarpKeys, Tile::kSubtiles - 1u);
      const uint32_t from =
          (mine ^ subtile % 2 * 64) + Tile::kLandingOffset + subtile / 2 * Tile::kSubtileBytes;
      const uint32_t to = mine + subtile * Tile::kSubtileBytes;
      Array<Array<uint32_t, 4>, 4> chunks;
      AL_UNROLL
      for (int i = 0; i < 4; ++i) chunks[i] = ptx::load_shared(from ^ i * 16);
      if (kSideBySide > 1) sync_wave();
      const auto store = [&](auto to_fp16) {
        AL_UNROLL
        for (int i = 0; i < 8; ++i) {
          const auto [low] = to_fp16(chunks[i / 2][i % 2 * 2]);
          const auto [high] = to_fp16(chunks[i / 2][i % 2 * 2 + 1]);
          ptx::store_shared(to ^ i * 16, {low[0], low[1], high[0], high[1]});
        }
      };
      (Policy::kFeatures & kE5M2Rows) && p_.k.dtype == DType::kE5M2 ? store(E5M2ToFp16{})
                                                                    : store(E4M3ToFp16{});
    }
    ptx::fence_async_proxy();
  }

  // The same from 32 bytes, in an order that ends where they landed. A code times its scale is
  // exact.
  template <class Tile>
  AL_DEVICE void widen_nvfp4(uint32_t mine, const typename Shared::Scales& scales) const {
    constexpr uint32_t kLast = Tile::kSubtiles - 1;
    constexpr bool kIsReversed = Tile::kLandingOffset < kSideBySide * Tile::kSubtileBytes;
    const uint32_t lane = ptx::opaque(threadIdx.x) % kWaveSize;
    AL_NO_UNROLL
    for (uint32_t first = 0; first <= kLast; first += kSideBySide) {
      const uint32_t subtile =
          min((kIsReversed ? kLast / kSideBySide * kSideBySide - first : first) + lane / kWarpKeys,
              kLast);
      const uint32_t from =
          (mine ^ subtile % 4 * 32) + Tile::kLandingOffset + subtile / 4 * Tile::kSubtileBytes;
      const Array<Array<uint32_t, 4>, 2> codes{ptx::load_shared(from), ptx::load_shared(from ^ 16)};
      const auto [factors] = E4M3ToFp16{}(scales[subtile][warp_ * kWarpKeys + lane % kWarpKeys]);
      if (kSideBySide > 1) sync_wave();
      AL_UNROLL
      for (int i = 0; i < 8; ++i) {
        auto pairs = bit_cast<Array<uint32_t, 4>>(widen_e2m1<fp16>(codes[i / 4][i % 4]));
        AL_UNROLL
        for (int j = 0; j < 4; ++j)
          pairs[j] = ptx::mul_f16x2(pairs[j], ptx::repeat_half(factors[i / 4], i / 2 % 2));
        ptx::store_shared((mine + subtile * Tile::kSubtileBytes) ^ i * 16, pairs);
      }
    }
    ptx::fence_async_proxy();
  }

  AL_DEVICE void convert_queries() {
    if constexpr (Shared::kConvertsQueries) {
      const uint32_t stage = query_tiles_ % Shared::kQueryStages;
      shared_.queries_barriers[stage].landed.wait(query_tiles_ / Shared::kQueryStages % 2);
      if (read_metadata(
              &shared_.items[query_tiles_++ / Shared::kQueryTiles % Shared::kItems].tokens)) {
        convert_rows(shared_.queries[stage], shared_.query_exponents[stage]);
      }
      ptx::fence_async_proxy();
      ptx::mbarrier_arrive(shared_.queries_barriers[stage].full.address());
    }
  }

  AL_DEVICE int query_row() const { return warp_ * 16 + ptx::opaque(threadIdx.x) % 16; }

  // Two lanes share a row. Its exponent is the power of two that undoes its scaling.
  AL_DEVICE void convert_rows(typename Shared::Queries& queries, int8_t* exponents) const {
    const uint32_t mine =
        ptx::opaque(queries.address() + SmemTileSw128::offset(query_row(), lane_id() / 16 * 4));
    // Flattened, a loop of one pass spills.
    const uint32_t end =
        Shared::Queries::kSubtiles > 1 ? sizeof queries : ptx::opaque(sizeof queries);
    const auto for_each_chunk = [&](auto use) {
      AL_NO_UNROLL
      for (uint32_t offset = 0; offset < end; offset += SmemTileSw128::kBytes) {
        Array<Array<uint32_t, 4>, 4> chunks;
        AL_UNROLL
        for (int i = 0; i < 4; ++i) chunks[i] = ptx::load_shared((mine + offset) ^ i * 16);
        AL_UNROLL
        for (int i = 0; i < 4; ++i) use((mine + offset) ^ i * 16, chunks[i]);
      }
    };
    uint32_t top = 0;
    for_each_chunk([&](uint32_t, const auto& pairs) {
      top = ptx::max_abs_bf16x2(top, ptx::max_abs_bf16x2(ptx::max_abs_bf16x2(pairs[0], pairs[1]),
                                                         ptx::max_abs_bf16x2(pairs[2], pairs[3])));
    });
    Fp16Range range;
    range.see(ptx::max_abs_bf16x2(top, shuffle_xor<16>(top)));
    const int exponent = range.settle_exponent();
    if (lane_id() < 16) exponents[query_row()] = exponent;
    for_each_chunk([&](uint32_t address, auto pairs) {
      AL_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = range.convert(pairs[i]);
      ptx::store_shared(address, pairs);
    });
  }

  const AttentionParams& p_;
  Shared& shared_;
  uint32_t query_tiles_ = 0;  // so far
  const int warp_ = uniform(wave_id() % 4);
};

}  // namespace aiter_like
