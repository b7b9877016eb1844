#include "kernels/sampling/sample.h"

namespace aiter_like {

// Not measured.
void summarize_rows(const Vocabulary& vocabulary, const Stream& stream) {
  Summarize<PlainRows, 256>::launch(vocabulary, stream);
}

void launch(const SampleParams& p, const Stream& stream) { launch_draws<Sample<2>>(p, stream); }

void launch(const SampleWithUniformsParams& p, const Stream& stream) {
  launch_draws<SampleWithUniforms>(p, stream);
}

}  // namespace aiter_like
