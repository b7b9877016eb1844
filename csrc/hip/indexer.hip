#include "kernels/attention/indexer/scores.h"
#include "matrix32.h"

namespace aiter_like {

// Not measured.
template <int kMostHeads>
using Indexer = IndexerScores<WaveMatrix32<fp16>, kMostHeads, 2>;

// gfx942's LDS holds two blocks only if they leave no room for the most heads.
void launch(const IndexerParams& p, const Stream& stream) {
  constexpr int kUsualHeads = AL_ARCH == 942 ? 64 : kIndexerMaxHeads;
  if (p.requests.heads.divisor <= kUsualHeads) return Indexer<kUsualHeads>::launch(p, stream);
  Indexer<kIndexerMaxHeads>::launch(p, stream);
}

}  // namespace aiter_like
