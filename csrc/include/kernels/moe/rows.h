// Two local kernels over received rows, [source rank, row, width], of which each source's header
// says how many are in use. Both are bound by memory.
#pragma once

#include "kernels/moe/segments.h"

namespace aiter_like {

// Copies the rows in use, a wave for each segment.
template <int kBlockThreads, int kLoads>
struct CopyRows {
  static constexpr int kThreads = kBlockThreads, kWaves = kThreads / kWaveSize;

  struct Params : CopyRowsParams {
    Segments<kLoads> segments;
  };

  static void launch(const CopyRowsParams& p, const Stream& stream) {
    const auto segments = Segments<kLoads>::of(p.payloads);
    launch_kernel<CopyRows>({ceil_div(p.rows * segments.per_row.divisor, kWaves), p.ranks},
                            Params{p, segments}, stream);
  }

  static AL_DEVICE void run(const Params& p) {
    const int rank = blockIdx.y, item = blockIdx.x * kWaves + wave_id();
    const DispatchHeader header = *p.headers.template at<DispatchHeader>(rank);
    if (item == 0 && rank == p.self && p.bad_expert.word && header.saw_bad_expert) {
      p.bad_expert.report();
    }
    const auto [row, index] = p.segments.per_row.divmod(item);
    if (row >= min(header.rows, p.rows)) return;
    const auto segment = p.segments.find(p.payloads, index);
    const Payload& payload = p.payloads.item[segment.payload];
    char* const to = p.to[segment.payload] + (int64_t{rank} * p.rows + row) * payload.row_bytes;
    Segments<kLoads>::copy(payload.access_bytes, payload.from.at(rank, row) + segment.column,
                           segment.bytes, 1,
                           [&, column = segment.column](int) { return to + column; });
  }
};

// Overwrites the expert ids of the rows not in use, a thread for each id.
struct Sanitize {
  static constexpr int kThreads = 256;

  static void launch(const SanitizeParams& p, const Stream& stream) {
    launch_kernel<Sanitize>({ceil_div(p.ids_per_rank, kThreads), p.ranks}, p, stream);
  }

  static AL_DEVICE void run(const SanitizeParams& p) {
    const int rank = blockIdx.y, index = blockIdx.x * kThreads + threadIdx.x;
    const auto [row, column] = p.width.divmod(index);
    if (index >= p.ids_per_rank || row < p.headers.at<DispatchHeader>(rank)->rows) return;
    if (p.expert_ids.dtype == DType::kI64) {
      *p.expert_ids.at<int64_t>(rank, row, column) = p.invalid_id;
    } else {
      *p.expert_ids.at<int32_t>(rank, row, column) = int32_t(p.invalid_id);
    }
  }
};

}  // namespace aiter_like
