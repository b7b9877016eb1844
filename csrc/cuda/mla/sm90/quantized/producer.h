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
    AL_UNROLL
    for (int i = 0; i <= Stage::kLatentSubtiles; ++i, to += SmemTileSw128::kBytes) {
      const ptx::TensorMap& map = i < Stage::kLatentSubtiles ? latent : rope;
      const int column = i % Stage::kLatentSubtiles * SmemTileSw128::kColumns;
      is_read_once ? ptx::tma_load_once(to, map, barrier, column, first.inner, first.outer)
                   : ptx::tma_load(to, map, barrier, column, first.inner, first.outer);
    }
  }
};

// Half of a key's e8m0 scales. The lane 16 away has the other half.
template <bool kIsFp4>
class HeldScales {
 public:
  using Scales = GroupScales<kIsFp4>;

  AL_DEVICE HeldScales(const RowField& field, RowIndex row) {
    if (!row) return;
    const char* const of_row = field.scales.at(row.outer, row.inner, 0);
    if constexpr (kIsFp4) {
      words_ = load<kCount>(reinterpret_cast<const uint8_t*>(of_row) + first());
    } else {
      AL_UNROLL
      for (int i = 0; i < kCount; ++i)
        words_.word[i] = uint8_t(of_row[scale_offset(field, (first() + i) * Scales::kColumns)]);
    }
  }

  AL_DEVICE void store_to(Scales& to, int key) const {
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

  AL_DEVICE int byte(int i) const {
    return kIsFp4 ? words_.word[i / 4] >> i % 4 * 8 & 0xFF : words_.word[i];
  }

  Packed<std::conditional_t<kIsFp4, uint8_t, uint32_t>, kCount> words_{};
};

// Draws half of a row into L2. Its neighbour, in a pair of lanes or of half warps, has the rest.
AL_DEVICE void prefetch_row(const RowSource& source, RowIndex row, int half) {
  const int bytes = source.latent.row_bytes / 2;
  const char* const mine = source.latent.data.at(row.outer, row.inner) + half * bytes;
  AL_NO_UNROLL
  for (int at = 0; at < bytes; at += 128) ptx::prefetch_to_l2(mine + at);
  ptx::prefetch_to_l2(source.rope.data.at(row.outer, row.inner));
}

template <class Policy>
AL_DEVICE void produce_quantized(const MLAParams& p, const QuantizedCacheMaps& maps,
                                 QuantizedShared<Policy>& shared) {
  using Shared = QuantizedShared<Policy>;
  using Stage = typename Shared::Stage;
  const RowSource& cache = p.sources[p.kCache];
  const int warp = uniform(wave_id() % 4);
  const int my_key = warp * kWarpKeys + lane_id() % kWarpKeys;
  PipelineState<Shared::kStages> state{.parity = 1};  // a lap early, which finds every stage free
  MlaTiles<Policy>::for_each(p, [&](const CtaTile& tile, int) {
    const typename Policy::Keys keys(p, tile, tile.key_end);
    int key = tile.key_begin + my_key;
    PendingIndex entry = keys.look_up(p, key);
    if (Shared::kRows > 16) {  // the consumers, which load them, are some tiles behind
      if (const RowIndex query = query_index(p, tile, threadIdx.x % kWarpgroup / 2))
        prefetch_row(p.sources[p.kQueries], query, threadIdx.x % 2);
    }
    RowIndex row = keys.place(p, key, entry);
    entry = keys.look_up(p, key += kTileKeys);
    AL_NO_UNROLL
    for (int left = key_tiles(tile); left-- > 0; state.advance()) {
      const HeldScales<Shared::kIsFp4> scales(cache.latent, Shared::kHasGroups ? row : RowIndex{});
      const uint16_t valid = ballot(bool(row));
      const RowIndex first{uniform(row.outer), uniform(row.inner)};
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
      row = keys.place(p, key, entry);
      if (Shared::kHasGroups && row) {
        ptx::prefetch_to_l2(cache.latent.scales.at(row.outer, row.inner, 0));
        if (Shared::kStages == 3) prefetch_row(cache, row, lane_id() / kWarpKeys);
      }
      if constexpr (Shared::kHasGroups) {
        scales.store_to(shared.scales[state.stage], my_key);
        arrive(metadata.full);
      }
      entry = keys.look_up(p, key += kTileKeys);
      span.end(p.profiler, Profiler::kLoad, threadIdx.x % kWarpgroup == 0);
    }
  });
}

}  // namespace aiter_like
