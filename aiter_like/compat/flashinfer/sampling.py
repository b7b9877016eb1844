"""`flashinfer.sampling`. Our ops have its signatures, but for its batch-invariant mode."""

from aiter_like.compat._unsupported import with_keywords
from aiter_like.ops import sampling as ours
from aiter_like.ops.sampling import (
    chain_speculative_sampling,
    top_k_mask_logits,
    top_p_renorm_probs,
)

# FlashInfer takes the others only with `batch_invariant`.
_PROBS = {"batch_invariant": False, "out": None}
_LOGITS = _PROBS | {"temperature": None, "return_logprob": False, "logprob_out": None}
_BOUND = {"top_k_max": None}

softmax = with_keywords(ours.softmax, {}, **_PROBS, out_dtype=None)
sampling_from_logits = with_keywords(ours.sampling_from_logits, {}, **_LOGITS)
sampling_from_probs = with_keywords(ours.sampling_from_probs, {}, **_PROBS)
top_k_sampling_from_probs = with_keywords(ours.top_k_sampling_from_probs, {}, **_PROBS)
top_p_sampling_from_probs = with_keywords(ours.top_p_sampling_from_probs, {}, **_PROBS)
min_p_sampling_from_probs = with_keywords(ours.min_p_sampling_from_probs, {}, **_PROBS)
top_k_top_p_sampling_from_probs = with_keywords(
    ours.top_k_top_p_sampling_from_probs, _BOUND, **_PROBS
)
top_k_top_p_sampling_from_logits = with_keywords(
    ours.top_k_top_p_sampling_from_logits, _BOUND, **_LOGITS, return_kept_logprob=False,
    kept_logprob_out=None,
)  # fmt: skip
top_k_renorm_probs = with_keywords(ours.top_k_renorm_probs, {"is_deterministic": False})
top_k_renorm_prob = top_k_renorm_probs
top_p_renorm_prob = top_p_renorm_probs

__all__ = [
    "chain_speculative_sampling",
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_prob",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_prob",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]
