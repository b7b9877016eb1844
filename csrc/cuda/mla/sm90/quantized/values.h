// O^T = V^T P^T for a quantised cache, over one work item. Each of the eight PV warps has 64
// columns.
//
// ldmatrix transposes pairs of bytes, so a lane gets two neighbouring fp8 columns of two keys, or
// four of fp4. Each two become its rows of a left operand, and stay neighbours in the output.
#pragma once

#include "mla/sm90/quantized/shared.h"

namespace aiter_like {

template <class Policy>
class QuantizedValues {
 public:
  using Shared = QuantizedShared<Policy>;
  static constexpr bool kIsFp4 = Shared::kIsFp4;
  static constexpr int kRows = Shared::kRows, kLaneRows = Shared::kLaneRows;
  static constexpr int kPieces = 4;                  // of 16 columns
  static constexpr int kChunks = kPieces >> kIsFp4;  // of 16 bytes

  // A load takes one chunk of 32 keys.
  AL_DEVICE void add(const Shared& shared, int stage) {
    const int chunk = wave_id() * kChunks;
    const uint32_t values = shared.stages[stage].address() + chunk / 8 * SmemTileSw128::kBytes +
                            SmemTileSw128::offset(lane_id(), chunk % 8);
    const Descriptor probs = Descriptor::of(ptx::shared_address(&shared.stages[stage].rope));
    const auto factors_of = [&](int group, int half) {
      const int key = half * 32 + lane_id() % 4 * 2;
      return load<8>(shared.scales[stage].by_group[group] + Shared::Scales::place(key));
    };
    if (ballot(shared.metadata[stage].must_rescale)) [[unlikely]] {
      const Floats<kLaneRows> by = shared.metadata[stage].rescale.of_my_rows();
      AL_UNROLL
      for (int i = 0; i < kPieces; ++i) sums_[i] = {sums_[i][0] * by, sums_[i][1] * by};
    }
    Packed<fp16, 8> factors;
    pin();
    multiply_widened<2 * kChunks, 1 + kIsFp4, Shared::kGroup, kRows == 64 ? 1 : 2>(
        [&](int i) {
          return ptx::ldmatrix_transposed((values ^ i % kChunks * 16) +
                                          i / kChunks * 32 * SmemTileSw128::kRowBytes);
        },
        [&](int part, const Operand& quantized) {
          Array<Operand, 2> operands;
          if constexpr (kIsFp4) {  // two pieces of one step
            if (part % 2 == 0) factors = factors_of(chunk + part / 2 % 2, part / 4);
            AL_UNROLL
            for (int j = 0; j < 8; ++j) {
              const int word = part % 2 * 2 + j / 4;
              operands[j / 2 % 2][j / 4 * 2 + j % 2] =
                  ptx::mul_f16x2(shift_e2m1_into_fp16(quantized[word])[j % 4], factors.word[word]);
            }
          } else {  // two steps of one piece
            if (Shared::kHasGroups && part % 4 == 0) factors = factors_of(wave_id(), part / 4);
            AL_UNROLL
            for (int j = 0; j < 4; ++j) {
              const auto pairs = ptx::cvt_f16x2_e4m3x2(ptx::swap_middle_bytes(quantized[j]));
              AL_UNROLL
              for (int r = 0; r < 2; ++r) {
                operands[j / 2][j % 2 * 2 + r] =
                    Shared::kHasGroups ? ptx::mul_f16x2(pairs[r], factors.word[j]) : pairs[r];
              }
            }
          }
          return operands;
        },
        [&](int part, int which, const Operand& operand) {
          const int piece = kIsFp4 ? (part & 2) + which : part % 4;
          const int step = part / 4 * 2 + (kIsFp4 ? part % 2 : which);
          ptx::wgmma(fp16{}, sums_[piece], operand, probs + step * 32);
        });
    ptx::wgmma_wait<0>();
    pin();
  }

  // Stores the output and lse, and frees the item's last stage.
  AL_DEVICE void finish(const MLAParams& p, int item, typename Shared::Metadata& last) const {
    const CtaTile tile = MlaTiles<Policy>::read(p, item);
    const float value_scale = Shared::kHasGroups ? 1 : single_scale(p.sources[p.kCache].latent);
    Array<CtaTile::RowResult, ceil_div(kRows, kWaveSize)> results;
    AL_UNROLL
    for (int first = 0; first < kRows; first += kWaveSize) {
      const int row = first + lane_id() % kRows;
      const OnlineSoftmax<OneLane> whole{last.row_max[row],
                                         sum(widen(load<4>(last.row_sums[row])))};
      results[first / kWaveSize] = tile.finish_row(p, row, whole.finish(kLn2, value_scale),
                                                   threadIdx.x < min(kRows, kWaveSize));
    }
    arrive(last.empty);
    const auto store_as = [&]<class T>(T) {
      const int mine = wave_id() * 32 + (lane_id() / 4 << kIsFp4);
      AL_UNROLL
      for (int r = 0; r < kLaneRows; ++r) {
        const int lane = transposed_row(r) % kWaveSize;
        void* const row = shuffle(results[r / 8].destination, lane);
        const float factor = shuffle(results[r / 8].factor, lane);
        Floats<2 * kPieces> values;
        AL_UNROLL
        for (int i = 0; i < 2 * kPieces; ++i) values[i] = sums_[i / 2][i % 2][r] * factor;
        constexpr int kRun = 2 << kIsFp4;
        const auto runs = bit_cast<Array<Packed<T, kRun>, kChunks>>(narrow<T>(values));
        T* const to = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(row) + 4 * mine);
        AL_UNROLL
        for (int i = 0; i < kChunks; ++i) {
          if (row) store(to + i * 8 * kRun, runs[i]);
        }
      }
    };
    if constexpr (Shared::kHasGroups) {  // only then may the output have another type
      p.output.out.dtype == DType::kBF16 ? store_as(bf16{}) : store_as(fp16{});
    } else {
      store_as(typename Policy::Element{});
    }
  }

 private:
  AL_DEVICE void pin() {
    AL_UNROLL
    for (int i = 0; i < kPieces; ++i) ptx::pin(sums_[i]);
  }

  Array<ptx::Accumulator<kRows>, kPieces> sums_{};
};

}  // namespace aiter_like
