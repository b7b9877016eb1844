// O^T = V^T P^T for the fp8 MLA kernel, over one work item. Each of the eight PV warps has 64
// columns.
//
// ldmatrix transposes pairs of bytes, so a lane gets two neighbouring columns of two keys. These
// become its two rows of the left operand, and it ends up with neighbouring columns of the output.
#pragma once

#include "mla/sm90/fp8/shared.h"

namespace aiter_like {

template <class Policy>
class Fp8Values {
 public:
  using Shared = Fp8Shared<Policy>;
  using Metadata = typename Shared::Metadata;
  static constexpr int kRows = Shared::kRows, kLaneRows = Shared::kLaneRows;
  static constexpr int kPieces = GroupScales::kColumns / 16;

  AL_DEVICE void add(const Shared& shared, int stage) {
    const Metadata& metadata = shared.metadata[stage];
    const uint32_t values = shared.stages[stage].address() + group() / 2 * SmemTileSw128::kBytes +
                            SmemTileSw128::offset(lane_id(), group() % 2 * kPieces);
    const Descriptor probs = Descriptor::of(ptx::shared_address(&shared.stages[stage].rope));
    if (ballot(metadata.must_rescale)) [[unlikely]] {
      const Floats<kLaneRows> factors = metadata.rescale.of_my_rows();
      AL_UNROLL
      for (int i = 0; i < kPieces; ++i) sums_[i] = {sums_[i][0] * factors, sums_[i][1] * factors};
    }
    Packed<fp16, 8> factors;  // of 32 keys
    pin();
    multiply_widened<2 * kPieces, false>(
        [&](int i) {
          return ptx::ldmatrix_transposed((values ^ i % kPieces * 16) +
                                          i / kPieces * 32 * SmemTileSw128::kRowBytes);
        },
        [&](int i, const Operand& quantized) {
          if (Shared::kHasGroups && i % kPieces == 0) {
            const int key = i / kPieces * 32 + lane_id() % 4 * 2;
            factors = load<8>(shared.scales[stage].by_group[group()] + GroupScales::place(key));
          }
          Array<Array<uint32_t, 2>, 4> pairs;
          AL_UNROLL
          for (int j = 0; j < 4; ++j) {
            pairs[j] = ptx::cvt_f16x2_e4m3x2(ptx::swap_middle_bytes(quantized[j]));
            if constexpr (Shared::kHasGroups) {
              pairs[j] = {ptx::mul_f16x2(pairs[j][0], factors.word[j]),
                          ptx::mul_f16x2(pairs[j][1], factors.word[j])};
            }
          }
          return bit_cast<Array<Operand, 2>>(pairs);
        },
        [&](int i, int step, const Operand& operand) {
          ptx::wgmma(fp16{}, sums_[i % kPieces], operand, probs + (i / kPieces * 2 + step) * 32);
        });
    ptx::wgmma_wait<0>();
    pin();
  }

  // Stores the output and lse, and frees the item's last stage.
  AL_DEVICE void finish(const MLAParams& p, int item, Metadata& last, float value_scale) const {
    const CtaTile tile = CtaTile::read(p, item);
    Array<CtaTile::RowResult, ceil_div(kRows, kWaveSize)> results;
    AL_UNROLL
    for (int first = 0; first < kRows; first += kWaveSize) {
      const int row = first + lane_id() % kRows;
      const OnlineSoftmax<OneLane> whole{last.row_max[row],
                                         sum(widen(load<4>(last.row_sums[row])))};
      results[first / kWaveSize] = tile.finish_row(p, row, whole.finish(kLn2, value_scale),
                                                   group() == 0 && lane_id() < kRows);
    }
    arrive(last.empty);
    const bool is_bf16 = Shared::kHasGroups ? p.output.out.dtype == DType::kBF16
                                            : std::is_same_v<typename Policy::Element, bf16>;
    AL_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      const int lane = transposed_row(r) % kWaveSize;
      auto* const row = static_cast<uint32_t*>(shuffle(results[r / 8].destination, lane));
      const float factor = shuffle(results[r / 8].factor, lane);
      AL_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        const float low = sums_[i][0][r] * factor, high = sums_[i][1][r] * factor;
        const uint32_t pair = is_bf16 ? pack_pair(bf16{}, low, high) : pack_pair(fp16{}, low, high);
        if (row) row[(group() * kPieces + i) * 8 + lane_id() / 4] = pair;
      }
    }
  }

 private:
  static AL_DEVICE int group() { return wave_id() % GroupScales::kGroups; }

  AL_DEVICE void pin() {
    AL_UNROLL
    for (int i = 0; i < kPieces; ++i) ptx::pin(sums_[i]);
  }

  Array<ptx::Accumulator<kRows>, kPieces> sums_{};
};

}  // namespace aiter_like
