// A consumer warpgroup of Hopper's grouped product. W is the dtype of the operands. It leaves
// each tile's results in shared memory, for the epilogue.
//
// In a tile of more than 64 rows, each warpgroup takes 64 of them against all four slabs. Otherwise
// it takes all the rows against two slabs. Up to 32 rows the operands are swapped, and the rows are
// the columns of its wgmmas.
//
// An fp8 wgmma keeps only 14 bits of its sums, and each 128 terms have their own scales. So each
// stage's products start from zero, and are then scaled and added to sums in fp32.
#pragma once

#include "experts/sm90/shared.h"

namespace aiter_like {

template <class W>
class Sm90ProductConsumer {
 public:
  using Shared = Sm90ProductShared;
  static constexpr bool kIsScaled = sizeof(W) == 1;

  // Of a warp, to release a stage. Every lane reads its scales, and only wgmma reads the rest.
  static constexpr int kReleases = kIsScaled ? kWaveSize : 1;

  AL_DEVICE Sm90ProductConsumer(const Sm90ProductParams& p, Shared& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  AL_DEVICE void run() {
    for_each_tile(shared_, [&](const ProductTile& tile, auto&&...) {
      const int rows = tile.rows;
      rows > 64   ? many_rows<2>()
      : rows > 32 ? many_rows<1>()
      : rows > 16 ? few_rows<32>()
                  : few_rows<16>();
      ptx::mbarrier_arrive(shared_.of_results.full.address());
      results_parity_ ^= 1;
    });
  }

 private:
  static constexpr int kSlabBytes = SmemTileSw128::kBytes;
  static constexpr int kRowsOffset = Shared::kSlabs * kSlabBytes;  // of `a` in a stage

  AL_DEVICE void await_room() const { shared_.of_results.empty.wait(results_parity_ ^ 1); }
  AL_DEVICE int warpgroup() const { return warp_ / 4; }
  AL_DEVICE DType dtype() const {
    return kIsScaled ? p_.dtype : std::is_same_v<W, bf16> ? DType::kBF16 : DType::kF16;
  }

  AL_DEVICE Descriptor await_stage() const {
    shared_.barriers[at_.stage].full.wait(at_.parity);
    if (!p_.has_a_map) ptx::fence_async_proxy();

    return Descriptor::of(ptx::shared_address(&shared_.stages[at_.stage]));
  }

  AL_DEVICE void release(uint32_t stage) const {
    Barrier& empty = shared_.barriers[stage].empty;
    kIsScaled ? ptx::mbarrier_arrive(empty.address()) : empty.arrive_as_warp();
  }

  static AL_DEVICE void multiply(auto& d, Descriptor stage, int left, int right, bool add) {
    AL_UNROLL
    for (int k = 0; k < Shared::kRowBytes; k += 32)
      ptx::wgmma(W{}, d, stage + (left + k), stage + (right + k), add || k > 0);
  }

  // For kHalves pairs of slabs.
  template <int kHalves>
  AL_DEVICE void many_rows() {
    const int first_half = kHalves == 1 ? warpgroup() : 0,
              first_row = (kHalves == 1 ? warp_ % 4 : warp_) * 16;
    const auto slabs = [&](int half) { return (first_half + half) * 2 * kSlabBytes; };
    const int steps = Shared::Steps::count(p_),
              rows = kRowsOffset + (kHalves - 1) * warpgroup() * kSlabBytes;
    const int row = first_row + AccumulatorLayout::row(0);
    Array<ptx::Accumulator<128>, kHalves> sums{};  // one of 256 would not assemble in 128 registers
    AL_NO_UNROLL
    for (int step = 0; step < steps; ++step, at_.advance()) {
      const Descriptor stage = await_stage();
      if constexpr (kIsScaled) {
        const Shared::Scales& scales = shared_.scales[at_.stage];
        AL_UNROLL
        for (int half = 0; half < kHalves; ++half) {
          ptx::Accumulator<kScaleBlock> products;
          ptx::wgmma_begin();
          multiply(products, stage, rows, slabs(half), false);
          ptx::wgmma_commit();
          const auto factors =
              Floats<2>{scales.a[row], scales.a[row + 8]} * scales.b[2 * (first_half + half)];
          ptx::wgmma_wait<0>();
          ptx::pin(products);
          if (half == kHalves - 1) release(at_.stage);
          AL_UNROLL
          for (int i = 0; i < 64; ++i) {
            float& sum = sums[half][i % 2][i / 2];
            sum = fmaf(products[i % 2][i / 2], factors[i % 2], sum);
          }
          ptx::pin(sums[half]);
        }
      } else {
        ptx::wgmma_begin();
        AL_UNROLL
        for (int half = 0; half < kHalves; ++half)
          multiply(sums[half], stage, rows, slabs(half), true);
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (step > 0) release(at_.previous_stage());
      }
    }
    if constexpr (!kIsScaled) {
      ptx::wgmma_wait<0>();
      ptx::pin(sums[0]), ptx::pin(sums[kHalves - 1]);
      release(at_.previous_stage());
    }

    await_room();
    AL_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int line = first_row + 8 * r + lane_id() % 8, run = 16 * first_half + lane_id() / 8;
      const auto stage = [&]<class X>(X) {
        AL_UNROLL
        for (int i = 0; i < 4 * kHalves; ++i) {
          const auto words = narrow<X>(bit_cast<Array<Floats<8>, 4>>(sums[i / 4][r])[i % 4]);
          ptx::stmatrix(ptx::shared_address(&shared_.results.at(line, run + 4 * i)),
                        bit_cast<Array<uint32_t, 4>>(words));
        }
      };
      dtype() == DType::kBF16 ? stage(bf16{}) : stage(fp16{});
    }
  }

  template <int kRows>
  AL_DEVICE void few_rows() {
    using Sums = ptx::Accumulator<kRows>;
    constexpr int kCount = kRows / 4;
    const int steps = Shared::Steps::count(p_), first_slab = 2 * warpgroup();
    const auto first_line = [&](int j) {
      return p_.is_sliced * (first_slab + j) * Shared::kBoxLines;
    };
    Array<Sums, 2> sums{};
    AL_NO_UNROLL
    for (int step = 0; step < steps; ++step, at_.advance()) {
      const Descriptor stage = await_stage();
      Array<Sums, 2> products;
      ptx::wgmma_begin();
      AL_UNROLL
      for (int j = 0; j < 2; ++j) {
        multiply(kIsScaled ? products[j] : sums[j], stage, (first_slab + j) * kSlabBytes,
                 kRowsOffset + first_line(j) * Shared::kRowBytes, !kIsScaled);
      }
      ptx::wgmma_commit();
      Array<Array<Floats<2>, kCount / 2>, 2> factors;
      if constexpr (kIsScaled) {
        const Shared::Scales& scales = shared_.scales[at_.stage];
        AL_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const int j = i % 2, line = first_line(j) + i / 2 * 8 + AccumulatorLayout::lane_column();
          factors[j][i / 2] = widen(load<2>(&scales.a[line])) * scales.b[first_slab + j];
        }
      }
      ptx::wgmma_wait<0>();
      release(at_.stage);
      AL_UNROLL
      for (int j = 0; j < 2; ++j) {
        ptx::pin(kIsScaled ? products[j] : sums[j]);
        AL_UNROLL
        for (int i = 0; i < kCount * kIsScaled; ++i) {
          AL_UNROLL
          for (int r = 0; r < 2; ++r)
            sums[j][r][i] = fmaf(products[j][r][i], factors[j][i / 2][i % 2], sums[j][r][i]);
        }
      }
    }

    // With sliced-K, the second warpgroup hands its sums to the first in lines that no row uses.
    using Flat = Floats<2 * kCount>;
    auto slabs = bit_cast<Array<Flat, 2>>(sums);

    float* const handed = reinterpret_cast<float*>(shared_.results.runs[Shared::kBoxLines]) +
                          threadIdx.x % kWarpgroup;
    await_room();
    if (p_.is_sliced) {
      slabs[0] = slabs[0] + slabs[1];
      AL_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        if (warpgroup() == 1) handed[i * kWarpgroup] = slabs[0][i];
      }
      ptx::sync_named<1, 2 * kWarpgroup>();
      if (warpgroup() == 1) return;
      AL_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) slabs[0][i] += handed[i * kWarpgroup];
    }
    AL_UNROLL
    for (int j = 0; j < 2; ++j) {
      const auto words =
          bit_cast<Array<Array<uint32_t, kCount / 2>, 2>>(narrow_as(dtype(), slabs[j]));
      const int run = (first_slab + j) * 8 + warp_ % 4 * 2 + lane_id() / 8 % 2;
      AL_UNROLL
      for (int i = 0; i < kCount / 2; i += 2) {
        Halves& to = shared_.results.at((i + lane_id() / 16) * 8 + lane_id() % 8, run);
        ptx::stmatrix_transposed(ptx::shared_address(&to),
                                 {words[0][i], words[1][i], words[0][i + 1], words[1][i + 1]});
      }
    }
  }

  const Sm90ProductParams& p_;
  Shared& shared_;
  const int warp_;  // of the eight
  PipelineState<Shared::kStages> at_;
  uint32_t results_parity_ = 0;
};

}  // namespace aiter_like
