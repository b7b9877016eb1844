#include "kernels/attention/indexer/portable.h"
#if AL_HOPPER_KERNELS
#include "indexer/sm90/scores.h"
#endif

namespace aiter_like {

template <class Kind, int kTokens, int kMostHeads, int kResidentBlocks>
using Indexer = PortableIndexer<Kind, WaveMatrix, kTokens, kMostHeads, kResidentBlocks>;

// From sm90 to sm110, fp8 mma.sync compiles to conversions and fp16 products, which on an H200 take
// longer than widening once. sm90's portable build has it all the same, so that it can be tested.
void launch(const IndexerParams& p, const Stream& stream) {
  [[maybe_unused]] const int heads = p.requests.heads.divisor;
#if AL_HOPPER_KERNELS
  if (p.quantized.dtype == DType::kE2M1x2) {
    if (heads <= 64 && suits_sm90_indexer(p)) return Sm90Indexer<64, true>::launch(p, stream);
  } else if (suits_sm90_indexer(p)) {
    if (heads <= 32) return Sm90Indexer<32>::launch(p, stream);
    if (heads > 64) return Sm90Indexer<kIndexerMaxHeads>::launch(p, stream);
    return Sm90Indexer<64>::launch(p, stream);
  }
#elif AL_ARCH == 89 || AL_ARCH == 90 || AL_ARCH >= 120
  if (IndexerOperands<fp8>::suit(p)) {
    if (heads > 64) return Indexer<fp8, 2, kIndexerMaxHeads, 2>::launch(p, stream);
    return Indexer<fp8, 4, 64, 2>::launch(p, stream);
  }
#endif
  if (p.quantized.dtype == DType::kE2M1x2)
    return Indexer<Mxfp4Keys, 1, kIndexerMaxHeads, 3>::launch(p, stream);
  Indexer<fp16, 1, kIndexerMaxHeads, 3>::launch(p, stream);
}

}  // namespace aiter_like
