// The producer warpgroup of the kernel for quantised caches. Each warp has TMA copy 16 keys of a
// tile, which lie in one page, and lays out their group scales.
#pragma once

#include <ptx/tma.h>

#include "mla/sm90/quantized/shared.h"

namespace aiter_like {

struct QuantizedCacheMaps {
  ptx::TensorMap latent, rope;
  bool is_read_once;  // as far as the host can tell

  static QuantizedCacheMaps of(const MLAParams& p, const Stream& stream) {
    const auto map_of = [&](const RowField& field) {
      const Strided<2>& data = field.data;
      return ptx::tensor_map(stream.device, data.data, field.row_bytes / 2,
                             {{p.page_table.page_size.divisor, data.byte_stride[1], kWarpKeys},
                              {p.page_table.pages.size, data.byte_stride[0], 1}});
    };
    const RowSource& cache = p.sources[p.kCache];
    return {map_of(cache.latent), map_of(cache.rope),
            p.requests.tokens * p.requests.heads.divisor <=
                int64_t{p.requests.batch} * p.schedule.shape.tile_rows};
  }

  // A warp's keys, from `first` on.
  template <class Stage>
  AL_DEVICE void copy(RowIndex first, uint32_t to, uint32_t barrier) const {
    const auto copy_with = [&](auto load) {
      AL_UNROLL
      for (int i = 0; i <= Stage::kLatentSubtiles; ++i) {
        load(to + i * SmemTileSw128::kBytes, i < Stage::kLatentSubtiles ? latent : rope, barrier,
             i % Stage::kLatentSubtiles * SmemTileSw128::kColumns, first.inner, first.outer);
      }
    };
    is_read_once ? copy_with([](const auto&... box) { ptx::tma_load_once(box...); })
                 : copy_with([](const auto&... box) { ptx::tma_load(box...); });
  }
};

// Half of a key's e8m0 scales. The lane 16 away has the other half.
template <bool kIsFp4>
class HeldScales {
 public:
  using Scales = GroupScales<kIsFp4>;

  // With groups of 128, both lanes load all four, and each counts twice.
  AL_DEVICE void fetch(const char* of_row, bool exists, bool has_large_groups) {
    const auto* const mine = reinterpret_cast<const uint8_t*>(of_row) + first() * !has_large_groups;
    bytes_ = exists ? load<kCount>(static_cast<const uint8_t*>(ptx::in_global_memory(mine)))
                    : Packed<uint8_t, kCount>{};
  }

  AL_DEVICE void store_to(Scales& to, int key, bool has_large_groups) const {
    const uint32_t order = kIsFp4 || !has_large_groups ? 0x3210 : first() ? 0x3322 : 0x1100;
    const auto byte = [&](int i) -> int {
      return ptx::permute(bytes_.word[i / 4], 0, 0x4440 | (order >> i % 4 * 4 & 3));
    };
    constexpr int kLeastTop = 64;  // keeps a row's sum, which is divided by units, finite
    int top = kLeastTop;
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) top = max(top, byte(i));
    top = max(top, shuffle_xor<16>(top));
    Floats<kCount> factors;
    AL_UNROLL
    for (int i = 0; i < kCount; ++i)
      factors[i] = power_of_two(max(byte(i) - top + Scales::kTopFactor, -127));
    const Packed<fp16, kCount> halves = narrow<fp16>(factors);
    store(&to.by_key[first() / 8][key][first() % 8], halves);
    AL_UNROLL
    for (int i = 0; i < kCount; ++i)
      to.by_group[first() + i][to.place(key)] = {uint16_t(halves.word[i / 2] >> i % 2 * 16)};
    if (first() > 0) return;
    to.units[key] = {E8M0{uint32_t(top)}.value() / (1 << Scales::kTopScale),
                     float(top - 127 - Scales::kTopScale)};
  }

 private:
  static constexpr int kCount = Scales::kGroups / 2;

  static AL_DEVICE int first() { return lane_id() / 16 * kCount; }

  Packed<uint8_t, kCount> bytes_{};
};

// The producer reaches an item some tiles before the QK warpgroup, which loads its queries.
AL_DEVICE void prefetch_queries(const MLAParams& p, const CtaTile& tile) {
  const RowIndex row = query_index(p, tile, threadIdx.x % kWarpgroup / 2);
  if (!row) return;
  const auto& [latent, rope] = p.sources[p.kQueries];
  const int half = latent.row_bytes / 2;
  const char* const mine = latent.data.at(row.outer, row.inner) + threadIdx.x % 2 * half;
  AL_NO_UNROLL
  for (int at = 0; at < half; at += 128) ptx::prefetch_to_l2(mine + at);
  ptx::prefetch_to_l2(rope.data.at(row.outer, row.inner));
}

// Every instruction here takes a cycle from the products. So a warp finds its keys of 32 tiles at
// once, a tile to a lane.
template <class Policy>
AL_DEVICE void produce_quantized(const MLAParams& p, const QuantizedCacheMaps& maps,
                                 QuantizedShared<Policy>& shared) {
  using Shared = QuantizedShared<Policy>;
  using Stage = typename Shared::Stage;
  const RowField& latent = p.sources[p.kCache].latent;
  const bool has_large_groups = !Shared::kIsFp4 && latent.group_size.divisor > 64;
  const int warp = uniform(wave_id() % 4), my_key = lane_id() % kWarpKeys;
  PipelineState<Shared::kStages> state{.parity = 1};  // a lap early, which finds every stage free
  MlaTiles<Policy>::for_each(p, [&](const CtaTile& tile, int) {
    const typename Policy::Keys keys(p, tile, tile.key_end);
    int key = tile.key_begin + lane_id() * kTileKeys + warp * kWarpKeys;
    PendingIndex entry = keys.look_up(p, key);
    if (Shared::kRows > 16) prefetch_queries(p, tile);
    AL_NO_UNROLL
    for (int left = key_tiles(tile); left > 0; left -= kWaveSize) {
      const RowIndex found = keys.place(p, key, entry);
      const uint32_t masks = found ? (1 << min(tile.key_end - key, kWarpKeys)) - 1 : 0;
      const char* const scales = latent.scales.at(max(found.outer, 0), found.inner, 0);
      entry = keys.look_up(p, key += kWaveSize * kTileKeys);
      HeldScales<Shared::kIsFp4> ahead;
      const auto fetch_scales = [&](int i) {
        const uint32_t valid = shuffle(masks, i);
        if constexpr (Shared::kHasGroups) {
          ahead.fetch(shuffle(scales, i) + uint32_t(my_key) * latent.scales.byte_stride[1],
                      valid >> my_key & 1, has_large_groups);
        }
        return valid;
      };
      uint32_t valid = fetch_scales(0);
      AL_NO_UNROLL
      for (int i = 0; i < min(left, kWaveSize); state.advance()) {
        const RowIndex first = shuffle(found, i);
        auto& metadata = shared.metadata[state.stage];
        metadata.empty.wait(state.parity);
        const Span span;
        if (ptx::elect_one()) {
          metadata.valid_of_warp[warp] = valid;
          ptx::mbarrier_arrive_expecting(metadata.full.address(), first ? sizeof(Stage) / 4 : 0);
          const uint32_t to =
              shared.stages[state.stage].address() + warp * kWarpKeys * SmemTileSw128::kRowBytes;
          if (first) maps.copy<Stage>(first, to, metadata.full.address());
        }
        const auto now = ahead;
        if (++i < kWaveSize) valid = fetch_scales(i);
        if constexpr (Shared::kHasGroups) {
          now.store_to(shared.scales[state.stage], warp * kWarpKeys + my_key, has_large_groups);
          arrive(metadata.full);
        }
        span.end(p.profiler, Profiler::kLoad, threadIdx.x % kWarpgroup == 0);
      }
    }
  });
}

}  // namespace aiter_like
