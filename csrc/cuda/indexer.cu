#include "kernels/attention/indexer/scores.h"

namespace aiter_like {

void launch(const IndexerParams& p, const Stream& stream) {
  IndexerScores<WaveMatrix<fp16>, kIndexerMaxHeads, 3>::launch(p, stream);
}

}  // namespace aiter_like
