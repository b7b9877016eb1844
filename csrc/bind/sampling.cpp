// The Python side allocates the outputs, and splits each setting into a tensor,
// which wins if it is there, and a number.
#include "params/sampling.h"

#include "host/numbers.h"
#include "host/scores.h"

namespace aiter_like {
namespace {

using enum DType;

constexpr int kOneBlockVocabulary = 4096;  // a row's block reads this much, and needs no scratch

FloatSetting float_setting(const Call& call, const OptionalTensor& each, double all, int rows,
                           const char* problem) {
  if (!each) return {{}, float(all)};
  check(*each).shape({Dim("rows", rows)}).dtype({kF32});
  return {strided<1>(each), 0, call.fault(*each, problem)};
}

FloatSetting fraction(const Call& call, const char* name, const OptionalTensor& each, double all,
                      int rows) {
  call.require(each || (all >= 0 && all <= 1), name, " must be from 0 to 1, got ", all);
  return float_setting(call, each, all, rows, "holds NaN; that row was not filtered by it");
}

IntSetting top_k_setting(const OptionalTensor& each, int64_t all, int rows) {
  if (each) check(*each).shape({Dim("rows", rows)}).dtype(kIndexTypes);
  return {indices(each), all};
}

RandomState random_state(const OptionalTensor& seed, int64_t seed_value,
                         const OptionalTensor& offset, int64_t offset_value, int outputs) {
  bool is_per_request = false;
  const auto setting = [&](const OptionalTensor& each, int64_t all) -> IntSetting {
    if (!each) return {{}, all};
    check(*each).shape({any("outputs")}).dtype(kIndexTypes);
    Indices entries = indices(*each);
    if (each->size(0) == 1) {
      entries.byte_stride[0] = 0;
    } else {
      check(*each).require(each->size(0) == outputs, "have 1 entry or one for each of the ",
                           outputs, " outputs, got ", each->size(0));
      is_per_request = true;
    }
    return {entries, 0};
  };
  return {setting(seed, seed_value), setting(offset, offset_value), is_per_request};
}

Vocabulary vocabulary_of(const Call& call, const TensorView& rows, bool is_logits) {
  const Scores all = scores(call, rows);
  check(rows).require(all.width > 0, "have a vocabulary of at least 1 token, got 0");
  if (all.width <= kOneBlockVocabulary) return {all, is_logits, {{}, 1}, {}};
  const int64_t row_bytes = ceil_div(all.width, kMinSamplingGroup) * 2 * sizeof(float);
  return {all, is_logits, {{}, 1}, {call.scratch(all.count * row_bytes), {row_bytes}, kF32}};
}

Draws draws_of(const Call& call, int rows, const OptionalTensor& row_indices,
               const TensorView& tokens, const OptionalTensor& valid) {
  if (row_indices) check(*row_indices).shape({any("outputs")}).dtype(kIndexTypes);
  const Dim outputs("outputs", row_indices ? row_indices->size(0) : rows);
  check(tokens).shape({outputs}).dtype(kIndexTypes).writable();
  if (valid) check(*valid).shape({outputs}).dtype({kBool}).writable();
  return {indices(row_indices),
          row_indices ? call.bound(*row_indices, rows, "holds a row past the last; its token is 0")
                      : Bound{rows, {}},
          strided<1>(tokens), strided<1>(valid), call.count("outputs", outputs)};
}

// Either top_k or min_p may filter, and min_p only probabilities.
template <bool kIsLogits>
void sample(const Call& call, const TensorView& rows, const OptionalTensor& row_indices,
            const OptionalTensor& top_k, int64_t top_k_value, const OptionalTensor& top_p,
            double top_p_value, const OptionalTensor& min_p, double min_p_value, bool is_joint,
            const OptionalTensor& seed, int64_t seed_value, const OptionalTensor& offset,
            int64_t offset_value, const TensorView& tokens, const OptionalTensor& valid) {
  check(rows).dims("rows", "vocabulary");
  const Vocabulary vocabulary = vocabulary_of(call, rows, kIsLogits);
  const int count = vocabulary.scores.count;
  const Draws draws = draws_of(call, count, row_indices, tokens, valid);
  launch(
      SampleParams{
          .vocabulary = vocabulary,
          .draws = draws,
          .top_k = top_k_setting(top_k, top_k_value, count),
          .top_p = fraction(call, "top_p", top_p, top_p_value, count),
          .min_p = fraction(call, "min_p", min_p, min_p_value, count),
          .is_joint = is_joint,
          .random = random_state(seed, seed_value, offset, offset_value, draws.count),
      },
      call.stream());
}
constexpr auto sample_probs = sample<false>, sample_logits = sample<true>;
AL_EXPORT(sample_probs);
AL_EXPORT(sample_logits);

void sampling_from_uniforms(const Call& call, const TensorView& probs, const TensorView& uniforms,
                            const OptionalTensor& row_indices, const OptionalTensor& top_p,
                            double top_p_value, bool has_top_p, const TensorView& out) {
  check(probs).dims("rows", "vocabulary");
  const Vocabulary vocabulary = vocabulary_of(call, probs, false);
  const Draws draws = draws_of(call, vocabulary.scores.count, row_indices, out, {});
  const Dim outputs("outputs", draws.count);
  if (has_top_p) {
    check(uniforms).shape({any("rounds"), outputs}).at_least(0, 1);
  } else {
    check(uniforms).shape({outputs});
  }
  check(uniforms).dtype({kF32});
  const TensorView rounds = has_top_p ? uniforms : uniforms.unsqueeze(0);
  launch(
      SampleWithUniformsParams{
          .vocabulary = vocabulary,
          .draws = draws,
          .uniforms = strided<2>(rounds),
          .bad_uniform = call.fault(uniforms, "holds an entry outside [0, 1]; its token is 0"),
          .rounds = call.count("rounds", rounds.size(0)),
          .top_p = fraction(call, "top_p", top_p, top_p_value, vocabulary.scores.count),
      },
      call.stream());
}
AL_EXPORT(sampling_from_uniforms);

// With no filter yet.
RewriteParams rewriting(const Call& call, const TensorView& rows, bool is_logits,
                        const TensorView& out) {
  check(rows).dims("rows", "vocabulary");
  const Vocabulary vocabulary = vocabulary_of(call, rows, is_logits);
  check(out).shape_of(rows).dtype(kScoreTypes).contiguous();
  return {.vocabulary = vocabulary, .top_p = {{}, 1}, .out = strided<1>(out)};
}

void softmax(const Call& call, const TensorView& logits, const OptionalTensor& temperature,
             double value, const TensorView& out) {
  RewriteParams p = rewriting(call, logits, true, out);
  p.vocabulary.temperature =
      float_setting(call, temperature, not_negative(call, "temperature", value), logits.size(0),
                    "holds an entry that is negative or not finite; that row took temperature 0");
  launch(p, call.stream());
}
AL_EXPORT(softmax);

void top_p_renorm_probs(const Call& call, const TensorView& probs, const OptionalTensor& top_p,
                        double value, const TensorView& out) {
  RewriteParams p = rewriting(call, probs, false, out);
  p.top_p = fraction(call, "top_p", top_p, value, probs.size(0));
  launch(p, call.stream());
}
AL_EXPORT(top_p_renorm_probs);

template <bool kIsLogits>
void keep_top_k(const Call& call, const TensorView& rows, const OptionalTensor& top_k,
                int64_t value, const TensorView& out) {
  RewriteParams p = rewriting(call, rows, kIsLogits, out);
  p.top_k = top_k_setting(top_k, value, rows.size(0));
  p.masks = kIsLogits;
  launch(p, call.stream());
}
constexpr auto top_k_renorm_probs = keep_top_k<false>, top_k_mask_logits = keep_top_k<true>;
AL_EXPORT(top_k_renorm_probs);
AL_EXPORT(top_k_mask_logits);

void chain_speculative_sampling(const Call& call, const TensorView& draft,
                                const TensorView& draft_tokens, const TensorView& target,
                                const TensorView& accepted, const TensorView& emitted,
                                const OptionalTensor& seed, int64_t seed_value,
                                const OptionalTensor& offset, int64_t offset_value,
                                const TensorView& tokens) {
  const auto [requests, steps, width] = check(draft).dims("requests", "steps", "vocabulary");
  const Dim one_more("steps+1", steps + 1);
  check(draft).dtype(kScoreTypes).dense_rows();
  check(draft_tokens).shape({requests, steps}).dtype(kIndexTypes);
  check(target).shape({requests, one_more, width});
  check(accepted).shape({requests}).dtype({kI32}).writable();
  check(emitted).shape({requests}).dtype({kI32}).writable();
  check(tokens).shape({requests, one_more}).dtype({kI32}).writable();
  launch(
      SpeculateParams{
          .vocabulary = vocabulary_of(call, target, false),
          .draft = strided<2>(draft),
          .target = strided<2>(target),
          .draft_tokens = strided<2>(draft_tokens),
          .tokens = strided<2>(tokens),
          .token_bound = call.bound(draft_tokens, width,
                                    "holds a token past the vocabulary; the draft ended there"),
          .accepted = strided<1>(accepted),
          .emitted = strided<1>(emitted),
          .steps = call.count("steps", steps),
          .random = random_state(seed, seed_value, offset, offset_value, requests),
      },
      call.stream());
}
AL_EXPORT(chain_speculative_sampling);

}  // namespace
}  // namespace aiter_like
