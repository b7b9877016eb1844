// Norm, RoPE, group quantisation and the MLA cache write, for queries and keys in one launch.
//
//   q_nope, q_pe [tokens, heads, latent | rope]     ->  q_out [tokens, heads, latent + rope]
//   kv_c, k_pe   [tokens, kv_heads, latent | rope]  ->  kv_cache[slot], k_pe_cache[slot]
//
// A block takes kRows (token, head) rows; the first blocks take the keys, the rest the queries.
// Each latent part goes to a subwarp, and the block's last waves share the short rope parts.
// Bound by memory: each byte moves once. Small batches are bound by latency instead, so the data is
// requested together with the slot, before it is known that the token is live.
#pragma once

#include "kernels/common/fp4.h"
#include "kernels/common/rotary.h"
#include "kernels/common/row.h"
#include "params/cache.h"

namespace aiter_like {

template <class X, class Row, int kRows, int kResidentBlocks>
struct FusedMLACache {
  using Params = FusedMLACacheParams;
  static constexpr int kPairs = 4;  // per lane
  static constexpr int kLatentThreads = kRows * Row::kLanes;
  static constexpr int kRopeThreads = kRows * 64 / (2 * kPairs);  // one pass at the usual width
  static constexpr int kThreads = kLatentThreads + kRopeThreads, kMinBlocks = kResidentBlocks;
  static_assert(kLatentThreads % kWaveSize == 0 && kRopeThreads % kWaveSize == 0);

  static void launch(const Params& p, const Stream& stream) {
    const int blocks = ceil_div(p.k.rows, kRows) + ceil_div(p.q.rows, kRows);
    launch_kernel<FusedMLACache>({blocks}, p, stream);
  }

  static AL_DEVICE void run(const Params& p) {
    const int first_row = blockIdx.x * kRows, key_rows = round_up(p.k.rows, kRows);
    if (first_row < key_rows) return process<true>(p, p.k, first_row);
    process<false>(p, p.q, first_row - key_rows);
  }

  template <bool kIsKey>
  static AL_DEVICE void process(const Params& p, const Params::Side& side, int first_row) {
    if (uniform(wave_id()) < kLatentThreads / kWaveSize) {
      return write_latent<kIsKey>(p, side, first_row + Row::subwarp());
    }
    const int log2_lanes = 31 - __clz(p.rope.dim / (2 * kPairs));
    AL_NO_UNROLL
    for (int i = threadIdx.x - kLatentThreads; i < kRows << log2_lanes; i += kRopeThreads) {
      const int row = first_row + (i >> log2_lanes);
      if (row < side.rows) write_rope<kIsKey>(p, side, row, i & ((1 << log2_lanes) - 1));
    }
  }

  static AL_DEVICE bool is_live(const Params& p, int64_t slot, int64_t position) {
    return p.paged.capacity.holds_unless_padding(slot) && p.rope.positions.holds(position);
  }

  template <bool kIsKey>
  static AL_DEVICE void write_latent(const Params& p, const Params::Side& side, int row) {
    // A subwarp past the last row follows row 0 and stores nothing, as shuffles need whole waves.
    const auto [token, head] = side.heads.divmod(row < side.rows ? row : 0);
    const bool has_norm = kIsKey || side.weight;
    const DType dtype = kIsKey ? p.kv_cache.dtype : p.q_out.dtype;
    const auto raw = Row::load_row(side.nope.at<X>(token, head), p.latent_dim);
    const int64_t slot = p.paged.slots[token], position = p.positions[token];
    const auto weight =
        Row::load_row(static_cast<const X*>(side.weight), has_norm ? p.latent_dim : 0);
    const float q_scale = !has_norm && is_fp8(dtype) ? p.q_scale.load() : 1.f;

    auto values = Row::widen_row(raw);
    if (has_norm) Row::rms_norm(values, weight, p.latent_dim, p.eps);

    const bool writes = row < side.rows && is_live(p, slot, position) && p.q_scale.admits(q_scale);
    const int width = writes ? p.latent_dim : 0;
    const auto [page, page_row] = p.paged.page_size.divmod(width ? slot : 0);
    char* const out = kIsKey ? p.kv_cache.at(page, page_row, head) : p.q_out.at(token, head);
    if (dtype == DType::kE2M1x2) {
      if (kIsKey) Row::template round_to<X>(values);
      return store_mxfp4(out, width, values);
    }
    if (!is_fp8(dtype)) {
      Row::store_row(reinterpret_cast<X*>(out) + p.latent_column, width, values);
      return;
    }
    auto* const scales = reinterpret_cast<uint8_t*>(out) + p.spare_column;
    Floats<Row::kChunks> factors;
    if (!has_norm) {
      factors = filled<Row::kChunks>(1.f / q_scale);
    } else {
      if (kIsKey) Row::template round_to<X>(values);  // as if read back from a 16-bit cache
      factors = Row::store_e8m0_scales(dtype, scales, width, p.log2_group_size, values);
      const int groups = width >> p.log2_group_size, padding = groups + Row::lane();
      if (padding < round_up(groups, kScaleBytesMultiple)) scales[padding] = 0;
    }
    Row::store_fp8(dtype, reinterpret_cast<fp8*>(out) + p.latent_column, width, values, factors);
  }

  // The codes, then a scale for each 32.
  static AL_DEVICE void store_mxfp4(char* out, int width, const Row::Values& values) {
    AL_UNROLL
    for (int c = 0; c < Row::kChunks; ++c) {
      const Mxfp4Scale scale(subwarp_reduce<32 / kChunk>(amax_bits(values[c]), Max{}));
      const uint32_t column = Row::column(c);
      if (column >= width) continue;
      reinterpret_cast<uint32_t*>(out)[column / kChunk] = scale.quantize(values[c]);
      if (column % 32 == 0) out[width / 2 + column / 32] = scale.byte;
    }
  }

  template <bool kIsKey>
  static AL_DEVICE void write_rope(const Params& p, const Params::Side& side, int row, int lane) {
    const auto [token, head] = side.heads.divmod(row);
    const int64_t slot = p.paged.slots[token], position = p.positions[token];
    const RotaryPairs<kPairs> pairs(p.rope.dim, p.rope.is_neox, lane);
    X* const pe = side.pe.at<X>(token, head);
    const auto runs = pairs.load_runs(pe);
    const bool is_in_place = kIsKey || !p.q_has_spare;
    const float q_scale = !is_in_place && is_fp8(p.q_out.dtype) ? p.q_scale.load() : 1.f;
    if (!is_live(p, slot, position) || !p.q_scale.admits(q_scale)) return;

    const auto rotated = pairs.rotate(runs, table_angles<X, kPairs>(p.rope, position, lane));

    if (is_in_place) {
      pairs.store_runs(pe, rotated);
    } else if (is_fp8(p.q_out.dtype)) {
      fp8* const spare = p.q_out.at<fp8>(token, head) + p.spare_column;
      pairs.store_runs_fp8(p.q_out.dtype, spare, rotated, 1.f / q_scale);
    } else {
      pairs.store_runs(p.q_out.at<X>(token, head) + p.spare_column, rotated);
    }
    if (kIsKey && p.k_pe_cache) {
      const auto [page, page_row] = p.paged.page_size.divmod(slot);
      pairs.store_runs(p.k_pe_cache.at<X>(page, page_row, head), rotated);
    }
  }
};

}  // namespace aiter_like
