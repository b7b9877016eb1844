// The grouped product on a wave's matrix instructions, for tiles of up to 64 rows and 256 columns.
//
// Each of a block's eight waves takes 32 rows of b against all the rows of `a`. The next stage
// waits in registers while this one is multiplied. W is the operands' dtype in memory, and X in
// shared memory, where fp8 is widened if the matrix cores do not take it.
#pragma once

#include "kernels/common/fp8.h"
#include "kernels/experts/epilogue.h"
#include "matrix.h"

namespace aiter_like {

constexpr int kLog2PortableTileRows = 6;

template <class W, class X = W>
struct PortableProduct {
  using Params = ProductParams;
  using Matrix = WaveMatrix<X>;

  static constexpr int kWaves = 8, kThreads = kWaves * kWaveSize;
  static constexpr bool kIsScaled = sizeof(W) == 1, kIsWidened = sizeof(W) < sizeof(X);
  static constexpr int kSlabs = Params::kSlabs, kSlabRows = Params::kSlabRows;
  static constexpr int kLines = 1 << kLog2PortableTileRows, kRowGroups = kLines / Matrix::kRows;
  static constexpr int kChunks = 8, kTerms = kChunks * Matrix::kTerms;  // of a line
  static constexpr int kPitch = kTerms + Matrix::kPadding, kAtOnce = kThreads / kChunks;
  static_assert(kRowGroups == kSlabs);

  using Steps = ProductSteps<kTerms * sizeof(W)>;
  using Chunk = Packed<W, Matrix::kTerms>;
  using Sums = Array<typename Matrix::Scores, kRowGroups>;

  // With sliced-K, each slab has its own 16 lines of `a`.
  union Shared {
    struct {
      alignas(16) X b[Params::kTileColumns][kPitch], a[kLines][kPitch];
      float a_scales[kLines], b_scales[kSlabs];
    } stage;
    StagedResults<kLines> results;
    float slices[kSlabs][Matrix::kRows][kSlabRows];
  };

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<PortableProduct>({p.tiles * p.column_tiles.divisor}, p, stream);
  }

  // A thread's part of each stage. Rows that do not exist repeat the last, and are never written.
  class Loader {
   public:
    AL_DEVICE Loader(const Params& p, const ProductTile& tile) : p_(p), tile_(tile) {
      AL_UNROLL
      for (int i = 0; i < kOfA; ++i) {
        const int row = p.is_sliced ? line(i) % Matrix::kRows : line(i);
        sources_[i] = tile.source(p, row);
      }
    }

    AL_DEVICE void fetch(int step) {
      const auto chunk = [&](const char* row, int slab) {
        const int byte = Steps::first_byte(p_, step, slab) + threadIdx.x % kChunks * sizeof(Chunk);
        return byte < p_.row_bytes ? *reinterpret_cast<const Chunk*>(row + byte) : Chunk{};
      };
      AL_UNROLL
      for (int i = 0; i < kOfB; ++i) {
        const int slab = i * kAtOnce / kSlabRows;
        const int row = min(tile_.slab_row(p_, slab) + line(i) % kSlabRows, p_.columns - 1);
        b_[i] = chunk(p_.b.at(tile_.expert, row), slab);
      }
      AL_UNROLL
      for (int i = 0; i < kOfA; ++i) {
        const int slab = line(i) / Matrix::kRows;
        a_[i] = chunk(p_.a.at(sources_[i]), slab);
        if constexpr (kIsScaled)
          a_scales_[i] = *p_.a_scale.at<float>(sources_[i], Steps::scale_block(p_, step, slab));
      }
      if constexpr (kIsScaled) {
        const int slab = threadIdx.x % kSlabs;
        b_scale_ = *reinterpret_cast<const float*>(tile_.slab_scales(p_, slab) +
                                                   Steps::scale_block(p_, step, slab) *
                                                       p_.b_scale.byte_stride[2]);
      }
    }

    AL_DEVICE void land(Shared& shared) const {
      const int column = threadIdx.x % kChunks * Matrix::kTerms;
      const float factor = kIsWidened ? e4m3_as_fp16_factor(p_.b.dtype) : 1;
      AL_UNROLL
      for (int i = 0; i < kOfB; ++i) store(&shared.stage.b[line(i)][column], operand(b_[i]));
      AL_UNROLL
      for (int i = 0; i < kOfA; ++i) {
        store(&shared.stage.a[line(i)][column], operand(a_[i]));
        if (kIsScaled && column == 0) shared.stage.a_scales[line(i)] = a_scales_[i] * factor;
      }
      if (kIsScaled && threadIdx.x < kSlabs) shared.stage.b_scales[threadIdx.x] = b_scale_ * factor;
    }

   private:
    static constexpr int kOfA = kLines / kAtOnce, kOfB = Params::kTileColumns / kAtOnce;

    static AL_DEVICE int line(int i) { return i * kAtOnce + threadIdx.x / kChunks; }

    AL_DEVICE Packed<X, Matrix::kTerms> operand(const Chunk& chunk) const {
      if constexpr (kIsWidened) {
        const bool is_fnuz = p_.b.dtype == DType::kE4M3Fnuz;
        return bit_cast<Packed<X, 8>>(Array<Packed<X, 4>, 2>{e4m3_as_fp16(chunk.word[0], is_fnuz),
                                                             e4m3_as_fp16(chunk.word[1], is_fnuz)});
      } else {
        return chunk;
      }
    }

    const Params& p_;
    const ProductTile tile_;
    Array<int, kOfA> sources_;
    Array<Chunk, kOfA> a_;
    Array<Chunk, kOfB> b_;
    Floats<kOfA> a_scales_;
    float b_scale_;
  };

  // fp8 products start from zero in each stage, and are scaled as they join the sums.
  static AL_DEVICE void multiply(Sums& sums, const Shared& shared, int wave, int first_line,
                                 int rows) {
    const auto& stage = shared.stage;
    AL_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      if (group * Matrix::kRows >= rows) break;
      const int line = first_line + group * Matrix::kRows;
      const Array<typename Matrix::Query, 2> a{
          Matrix::template load_query<kPitch>(stage.a[line]),
          Matrix::template load_query<kPitch>(stage.a[line] + Matrix::kStep)};
      typename Matrix::Scores products{};
      Matrix::template add_many_scores<kPitch, 2, 1>(kIsScaled ? products : sums[group], a.item,
                                                     stage.b[wave * Matrix::kKeys]);
      AL_UNROLL
      for (int r = 0; r < Matrix::kLaneRows * kIsScaled; ++r) {
        const float factor = stage.a_scales[line + Matrix::row(r)] * stage.b_scales[wave / 2];
        sums[group][r] = sums[group][r] + products[r] * factor;
      }
    }
  }

  // Leaves the sum of the four slabs' results in the first slab's waves.
  static AL_DEVICE void add_slices(typename Matrix::Scores& sums, Shared& shared, int wave) {
    const auto for_each = [&](auto visit) {
      AL_UNROLL
      for (int i = 0; i < Matrix::kLaneRows * Matrix::kLaneKeys; ++i) {
        const int r = i / Matrix::kLaneKeys, j = i % Matrix::kLaneKeys;
        const int column = wave % 2 * Matrix::kKeys + Matrix::lane_key() + Matrix::key(j);
        visit(sums[r][j],
              [&](int slab) -> float& { return shared.slices[slab][Matrix::row(r)][column]; });
      }
      sync_block();
    };
    for_each([&](float sum, auto slice) { slice(wave / 2) = sum; });
    for_each([](float& sum, auto slice) { sum = slice(0) + slice(1) + slice(2) + slice(3); });
  }

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const ProductTile tile = ProductTile::at(p, blockIdx.x);
    if (tile.rows == 0) return;
    const int wave = uniform(wave_id()), steps = Steps::count(p);
    Loader loader(p, tile);
    loader.fetch(0);
    Sums sums{};
    AL_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      loader.land(shared);
      sync_block();
      if (step + 1 < steps) loader.fetch(step + 1);
      multiply(sums, shared, wave, p.is_sliced ? wave / 2 * Matrix::kRows : 0, tile.rows);
      sync_block();
    }
    if (p.is_sliced) add_slices(sums[0], shared, wave);
    AL_UNROLL
    for (int i = 0; i < kRowGroups * Matrix::kLaneRows; ++i) {
      const int group = i / Matrix::kLaneRows, r = i % Matrix::kLaneRows;
      const auto pairs = narrow_as(p.dtype, sums[group][r]);
      AL_UNROLL
      for (int j = 0; j < Matrix::kLaneKeys; j += 2) {
        const int column = wave * Matrix::kKeys + Matrix::lane_key() + Matrix::key(j);
        Halves& run = shared.results.at(group * Matrix::kRows + Matrix::row(r), column / 8);
        run.word[column % 8 / 2] = pairs.word[j / 2];
      }
    }
    sync_block();
    shared.results.template write<kWaves>(p, tile, wave);
  }
};

}  // namespace aiter_like
