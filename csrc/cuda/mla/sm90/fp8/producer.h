// The producer warpgroup of the fp8 MLA kernel. Each warp has TMA copy 16 keys of a tile, which lie
// in one page, and lays out their group scales.
#pragma once

#include <ptx/tma.h>

#include "mla/sm90/fp8/shared.h"

namespace aiter_like {

struct Fp8CacheMaps {
  ptx::TensorMap latent, rope;
  bool is_read_once;  // as far as the host can tell

  static Fp8CacheMaps of(const MLAParams& p, const Stream& stream) {
    const auto map_of = [&](const RowField& field) {
      const Strided<2>& data = field.data;
      return ptx::tensor_map(
          stream.device, data.data, is_fp8(data.dtype) ? field.width / 2 : field.width,
          {{p.page_table.page_size.divisor, data.byte_stride[1], Fp8Stage::kWarpKeys},
           {p.page_table.pages.size, data.byte_stride[0], 1}});
    };
    const RowSource& cache = p.sources[p.kCache];
    return {map_of(cache.latent), map_of(cache.rope),
            p.requests.tokens * p.requests.heads.divisor <=
                int64_t{p.requests.batch} * p.schedule.shape.tile_rows};
  }

  // A warp's keys, from `first` on.
  AL_DEVICE void copy(RowIndex first, uint32_t to, uint32_t barrier) const {
    AL_UNROLL
    for (int i = 0; i <= Fp8Stage::kLatentSubtiles; ++i, to += SmemTileSw128::kBytes) {
      const ptx::TensorMap& map = i < Fp8Stage::kLatentSubtiles ? latent : rope;
      const int column = i % Fp8Stage::kLatentSubtiles * SmemTileSw128::kColumns;
      is_read_once ? ptx::tma_load_once(to, map, barrier, column, first.inner, first.outer)
                   : ptx::tma_load(to, map, barrier, column, first.inner, first.outer);
    }
  }
};

// Half of a key's e8m0 scales. The lane 16 away has the other half.
class HeldScales {
 public:
  AL_DEVICE HeldScales(const RowField& field, RowIndex row) {
    if (!row) return;
    const char* const of_row = field.scales.at(row.outer, row.inner, 0);
    AL_UNROLL
    for (int i = 0; i < kCount; ++i)
      bytes_[i] = uint8_t(of_row[scale_offset(field, (first() + i) * GroupScales::kColumns)]);
  }

  AL_DEVICE void store_to(GroupScales& to, int key) const {
    constexpr int kLeastTop = 64;  // keeps a row's sum, which is divided by units, finite
    int top = max(max(max(bytes_[0], bytes_[1]), max(bytes_[2], bytes_[3])), kLeastTop);
    top = max(top, shuffle_xor<16>(top));
    Floats<kCount> factors;
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) factors[i] = power_of_two(max(bytes_[i] - top + 6, -127));
    const Packed<fp16, kCount> halves = narrow<fp16>(factors);
    store(&to.by_key[key][first()], halves);
    AL_UNROLL
    for (int i = 0; i < kCount; ++i)
      to.by_group[first() + i][to.place(key)] = {uint16_t(halves.word[i / 2] >> i % 2 * 16)};
    if (first() == 0) to.units[key] = {E8M0{uint32_t(top)}.value() / 64, float(top - 127 - 6)};
  }

 private:
  static constexpr int kCount = GroupScales::kGroups / 2;

  static AL_DEVICE int first() { return lane_id() / 16 * kCount; }

  Array<int, kCount> bytes_{};
};

// The producer reaches an item some tiles before the QK warpgroup, which loads its queries.
AL_DEVICE void prefetch_queries(const MLAParams& p, const CtaTile& tile) {
  const RowIndex row = query_index(p, tile, threadIdx.x % kWarpgroup / 2);
  if (!row) return;
  const auto& [latent, rope] = p.sources[p.kQueries];
  const int half = is_fp8(latent.data.dtype) ? kMLAMaxLatent / 2 : kMLAMaxLatent;  // in bytes
  const char* const mine = latent.data.at(row.outer, row.inner) + threadIdx.x % 2 * half;
  AL_NO_UNROLL
  for (int at = 0; at < half; at += 128) ptx::prefetch_to_l2(mine + at);
  ptx::prefetch_to_l2(rope.data.at(row.outer, row.inner));
}

template <class Policy>
AL_DEVICE void produce_fp8(const MLAParams& p, const Fp8CacheMaps& maps,
                           Fp8Shared<Policy>& shared) {
  using Shared = Fp8Shared<Policy>;
  const int warp = uniform(wave_id() % 4);
  const int my_key = warp * Fp8Stage::kWarpKeys + lane_id() % Fp8Stage::kWarpKeys;
  PipelineState<Shared::kStages> state{.parity = 1};  // a lap early, which finds every stage free
  for_each_tile(p, [&](const CtaTile& tile, int) {
    const typename Policy::Keys keys(p, tile, tile.key_end);
    int key = tile.key_begin + my_key;
    PendingIndex entry = keys.look_up(p, key);
    if (Shared::kRows > 16) prefetch_queries(p, tile);
    AL_NO_UNROLL
    for (int left = key_tiles(tile); left-- > 0; state.advance()) {
      const RowIndex row = keys.place(p, key, entry);
      entry = keys.look_up(p, key += Fp8Stage::kKeys);
      const HeldScales scales(p.sources[p.kCache].latent, Shared::kHasGroups ? row : RowIndex{});
      const uint16_t valid = ballot(bool(row));
      const RowIndex first{uniform(row.outer), uniform(row.inner)};
      auto& metadata = shared.metadata[state.stage];
      metadata.empty.wait(state.parity);
      const Span span;
      if (ptx::elect_one()) {
        metadata.valid_of_warp[warp] = valid;
        ptx::mbarrier_arrive_expecting(metadata.full.address(), first ? sizeof(Fp8Stage) / 4 : 0);
        const uint32_t to = shared.stages[state.stage].address() +
                            warp * Fp8Stage::kWarpKeys * SmemTileSw128::kRowBytes;
        if (first) maps.copy(first, to, metadata.full.address());
      }
      if constexpr (Shared::kHasGroups) {
        scales.store_to(shared.scales[state.stage], my_key);
        arrive(metadata.full);
      }
      span.end(p.profiler, Profiler::kLoad, threadIdx.x % kWarpgroup == 0);
    }
  });
}

}  // namespace aiter_like
