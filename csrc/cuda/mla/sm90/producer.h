// A producer warpgroup for rows that lie anywhere and in any format: 16-bit rows
// with cp.async, and quantised rows through its registers. Queries have a stage of their own, and
// keys go round two more.
//
// A warp that has its scheduler to itself takes about five cycles for each dependent instruction.
// So whatever depends on the format is settled before a loop over tiles, not in it.
#pragma once

#include "mla/sm90/gather.h"

namespace aiter_like {

struct ProducerStages {
  static constexpr int kKeyStages = 2, kQueryStage = kKeyStages;

  MLAStage stages[kKeyStages + 1];
  StageMetadata metadata[kKeyStages + 1];
  Barrier empty[kKeyStages + 1];
  DeferredScales deferred;  // is there once the first queries are

  // For the whole block. One warpgroup frees the queries, and `key_users` threads the keys.
  AL_DEVICE void prepare(int width, int key_users) {
    if (const int i = threadIdx.x; i <= kQueryStage) {
      metadata[i].full.init(2 * kWarpgroup);  // each lane's copies, and its stores
      metadata[i].has_probs.init(kWarpgroup);
      empty[i].init(i == kQueryStage ? kWarpgroup : key_users);
    }
    if (width <= kMLAMaxLatent - SmemTileSw128::kColumns) [[unlikely]] {
      for (MLAStage& stage : stages) stage.clear_unused(width);
    }
    sync_block();
  }
};

// The rows of the queries' stage past kQueryRows are left alone. Two producers take turns at the
// keys, each with its own stage.
template <class Policy, int kProducers>
class MlaProducer {
 public:
  AL_USE_POLICY(Policy);
  static constexpr int kQueryRows = tile_rows(Policy::kFeatures);

  AL_DEVICE MlaProducer(const Params& p, ProducerStages& shared, uint32_t index = 0)
      : p(p), shared_(shared), state_{kProducers > 1 ? index : 0, 1} {}

  AL_DEVICE void run() {
    const bool loads_queries = kProducers == 1 || state_.stage == 1;
    if (Format::kHasFp8 && loads_queries && threadIdx.x % kWarpgroup == 0)
      shared_.deferred = DeferredScales::of(p);
    int others = kProducers == 1 ? 0 : state_.stage;  // tiles before this producer's next
    MlaTiles<Policy>::for_each(p, [&](const CtaTile& tile, int) {
      int key = uniform(tile.key_begin);
      const int end = key + key_tiles(tile) * MLAStage::kRows;
      Walk walk{Keys(p, tile, tile.key_end)};
      walk.start(p, key, others);

      // The queries, and then the keys of each source in turn.
      Run run{Params::kQueries, loads_queries, query_index(p, tile, row())};
      for (;;) {
        if (kProducers == 1 || run.tiles > 0) load(run, walk);
        sync_wave();  // without these two, ptxas takes the whole producer to be divergent
        if (key >= end) return;
        if (run.source != Params::kQueries) walk.start(p, key, others);
        const int run_end = min(end, Keys::source_end(p, walk.source));
        const int tiles = uint32_t(run_end - key) / MLAStage::kRows;
        const RowIndex first = walk.next(p);
        sync_wave();
        run = {walk.source, (tiles - others + kProducers - 1) / kProducers, first};
        key = run_end, others = (others - tiles) & (kProducers - 1);
      }
    });
  }

 private:
  static AL_DEVICE int row() { return first_gathered_row() + lane_id() % kGatherRows; }

  // Finds this lane's row of one tile after another, with the next entry on its way.
  struct Walk {
    Keys keys;
    int source = Params::kCache, key = 0;
    PendingIndex entry;

    AL_DEVICE void start(const Params& p, int first_key, int skipped_tiles) {
      source = Keys::source(p, first_key);
      key = first_key + skipped_tiles * MLAStage::kRows + row();
      look_up(p);
    }

    AL_DEVICE void look_up(const Params& p) {
      const KeyEntry found = keys.find(p, key, source);
      entry = found.load();
      if (found.exists)
        ptx::prefetch_to_l2(found.address + kProducers * 256);  // which never faults
    }

    AL_DEVICE RowIndex next(const Params& p) {
      const RowIndex place = keys.place(p, key, entry, source);
      key += kProducers * MLAStage::kRows;
      look_up(p);
      return place;
    }
  };

  // Tiles from one source.
  struct Run {
    int source, tiles;
    RowIndex first;
  };

  AL_DEVICE void load(const Run& run, Walk& walk) {
    const RowSource& from = p.sources[run.source];
    const bool is_query = run.source == Params::kQueries;
    if (is_query && uniform(first_gathered_row()) >= kQueryRows) {
      await_stage(is_query);
      return publish(is_query, false);
    }
    RowAddresses rows = RowAddresses::of(from, run.first);
    if (Format::kHasFp8 && from.rope.data.dtype != DType::kE4M3Fnuz) {
      if (HeldFp8<Policy, 0>::suits(from.latent)) [[likely]]
        return load_held<HeldFp8>(run, walk, from, rows, is_query);
      if (HeldFp4<Policy, 0>::suits(from.latent))
        return load_held<HeldFp4>(run, walk, from, rows, is_query);
    }

    AL_NO_UNROLL
    for (int left = run.tiles; left > 0; --left) {
      const Span span;
      const FieldCopy latent = FieldCopy::of_latent(rows);
      const FieldCopy rope = FieldCopy::of_rope(from.rope, rows);
      MLAStage& stage = await_stage(is_query);
      rope.start_rope(from, stage);
      if (Format::kHasFp8 && from.latent.is_quantized()) [[unlikely]] {
        dequantize_any_latent<X>(from.latent, rows, stage);
      } else {
        latent.start_latent(from, stage);
      }
      if (Format::is_fp8(from.rope.data.dtype)) [[unlikely]]
        dequantize_copied_rope<X>(from, from.rope.data.dtype, stage);
      publish(is_query, rows.exists());
      if (left > 1) rows = RowAddresses::of(from, walk.next(p));
      span.end(p.profiler, Profiler::kLoad, threadIdx.x % kWarpgroup == 0);
    }
  }

  // Half of the rows are on their way while the other half are dequantised. ptxas makes a warp
  // wait for all of its loads together, so a half is asked for only once the other has been
  // settled.
  template <template <class, int> class Held>
  AL_DEVICE void load_held(const Run& run, Walk& walk, const RowSource& from, RowAddresses rows,
                           bool is_query) {
    const bool leads_group = blockIdx.x % p.schedule.shape.group_ctas == 0;
    Held<Policy, 0> upper;
    const auto scale_offsets = upper.scale_offsets(from.latent);
    upper.fetch(from.latent, rows, scale_offsets);
    if (rows.exists()) rows.prefetch_quantized(from);
    AL_NO_UNROLL
    for (int left = run.tiles; left > 0; --left) {
      const Span span;
      upper.settle(from.latent);
      sync_wave();
      const RowAddresses ahead = RowAddresses::of(from, is_query ? RowIndex{} : walk.next(p));
      Held<Policy, 1> lower;
      lower.fetch(from.latent, rows, scale_offsets);
      if (leads_group && ahead.exists()) ahead.prefetch_quantized(from);
      MLAStage& stage = await_stage(is_query);
      upper.commit(from.latent, stage);
      const FieldCopy rope = FieldCopy::of_rope(from.rope, rows);
      lower.settle(from.latent);
      rope.start_rope(from, stage);
      lower.commit(from.latent, stage, 0, 1);
      sync_wave();
      upper.fetch(from.latent, ahead, scale_offsets);
      sync_wave();  // or ptxas puts those loads off to the end of the tile
      lower.commit(from.latent, stage, 1);
      if (is_fp8(from.rope.data.dtype)) [[unlikely]]
        dequantize_copied_rope<X>(from, kNativeE4M3, stage);
      publish(is_query, rows.exists());
      rows = ahead;
      span.end(p.profiler, Profiler::kLoad, threadIdx.x % kWarpgroup == 0);
    }
  }

  AL_DEVICE MLAStage& await_stage(bool is_query) {
    const int index = is_query ? shared_.kQueryStage : state_.stage;
    shared_.empty[index].wait(is_query ? query_parity_ : state_.parity);
    return shared_.stages[index];
  }

  AL_DEVICE void publish(bool is_query, bool has_row) {
    StageMetadata& metadata = shared_.metadata[is_query ? shared_.kQueryStage : state_.stage];
    ptx::arrive_after_copies(metadata.full.address());
    const LaneMask valid = ballot(has_row);
    if (lane_id() < 2) metadata.valid_bytes[wave_id() % 4 * 2 + lane_id()] = valid >> lane_id() * 8;
    arrive(metadata.full);
    if (is_query) {
      query_parity_ ^= 1;
    } else {
      kProducers == 1 ? state_.advance() : void(state_.parity ^= 1);
    }
  }

  const Params& p;
  ProducerStages& shared_;
  PipelineState<ProducerStages::kKeyStages>
      state_;  // starts a lap early, which finds every stage free
  uint32_t query_parity_ = 1;
};

}  // namespace aiter_like
