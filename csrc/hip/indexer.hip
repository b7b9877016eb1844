#include "kernels/attention/indexer/portable.h"
#include "matrix32.h"

namespace aiter_like {

// Not measured. gfx942's LDS holds two blocks only if each has under 32 KiB.
template <class X>
using Matrix = WaveMatrix32<X>;
template <class Kind, int kTokens, int kMostHeads>
using Indexer = PortableIndexer<Kind, Matrix, kTokens, kMostHeads, 2>;

void launch(const IndexerParams& p, const Stream& stream) {
  constexpr int kTokens = AL_ARCH == 942 ? 3 : 4;
  const bool has_many_heads = p.requests.heads.divisor > 64;
  if (p.quantized.dtype == DType::kE2M1x2)
    return Indexer<Mxfp4Keys, 1, kIndexerMaxHeads>::launch(p, stream);
  if (IndexerOperands<fp8>::suit(p)) {
    if (has_many_heads) return Indexer<fp8, kTokens / 2, kIndexerMaxHeads>::launch(p, stream);
    return Indexer<fp8, kTokens, 64>::launch(p, stream);
  }
  if (has_many_heads) return Indexer<fp16, 1, kIndexerMaxHeads>::launch(p, stream);
  Indexer<fp16, 1, AL_ARCH == 942 ? 64 : kIndexerMaxHeads>::launch(p, stream);
}

}  // namespace aiter_like
