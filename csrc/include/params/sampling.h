// Drawing tokens from rows of probabilities or logits, and rewriting such rows.
#pragma once

#include "params/scores.h"

namespace aiter_like {

constexpr int kMinSamplingGroup = 128;  // tokens to each summary, at the least

// A setting that is one number, or a vector with an entry per row.
struct FloatSetting {
  Strided<1> each;  // fp32
  float all;
  Fault bad_entry;  // numbers are checked on the host

  AL_HOST_DEVICE float operator[](int row) const { return each ? *each.at<float>(row) : all; }
};

struct IntSetting {
  Indices each;
  int64_t all;

  AL_HOST_DEVICE int64_t operator[](int row) const { return each ? each[row] : all; }
};

struct RandomState {
  IntSetting seed, offset;  // by output
  bool is_per_request;      // if not, an output's place in the batch sets its stream apart
};

// The rows to draw from.
struct Vocabulary {
  Scores scores;
  bool is_logits;
  FloatSetting temperature;  // of logits
  Strided<1> summaries;      // scratch: [rows, width / kMinSamplingGroup, 2], fp32, optional
};

// Which row each output is drawn from, and where it goes.
struct Draws {
  Indices rows;  // [count], optional
  Bound row_bound;
  Strided<1> tokens;  // [count], int32 or int64
  Strided<1> valid;   // [count], bool, optional
  int count;
};

struct SampleParams {
  Vocabulary vocabulary;
  Draws draws;
  IntSetting top_k;
  FloatSetting top_p, min_p;
  bool is_joint;  // top_p is a share of the whole row, not of what top_k leaves
  RandomState random;
};

struct SampleWithUniformsParams {
  Vocabulary vocabulary;
  Draws draws;
  Strided<2> uniforms;  // [rounds, draws], fp32
  Fault bad_uniform;
  int rounds;
  FloatSetting top_p;
};

struct RewriteParams {
  Vocabulary vocabulary;
  IntSetting top_k;
  FloatSetting top_p;  // for probabilities only
  bool masks;          // write the kept scores and -inf, not probabilities
  Strided<1> out;      // [rows, width]
};

struct SpeculateParams {
  Vocabulary vocabulary;            // its scores are the first target row of each request
  Strided<2> draft, target;         // [requests, steps, width] and [requests, steps + 1, width]
  Strided<2> draft_tokens, tokens;  // [requests, steps] and, in int32, [requests, steps + 1]
  Bound token_bound;
  Strided<1> accepted, emitted;  // [requests], int32; added to
  int steps;
  RandomState random;
};

void launch(const SampleParams& params, const Stream& stream);
void launch(const SampleWithUniformsParams& params, const Stream& stream);
void launch(const RewriteParams& params, const Stream& stream);
void launch(const SpeculateParams& params, const Stream& stream);

}  // namespace aiter_like
