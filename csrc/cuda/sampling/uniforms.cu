#include "kernels/sampling/sample.h"

namespace aiter_like {

void launch(const SampleWithUniformsParams& p, const Stream& stream) {
  launch_draws<SampleWithUniforms>(p, stream);
}

// Measured on an H100.
void summarize_rows(const Vocabulary& vocabulary, const Stream& stream) {
  Summarize<PlainRows, 128, 8>::launch(vocabulary, stream);
}

}  // namespace aiter_like
