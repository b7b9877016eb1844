"""References for aiter_like.ops.sampling: the exact distributions, by sorting, in float64."""

import torch
from torch import Tensor
from torch.nn.functional import pad

Setting = Tensor | float


def _column(setting: Setting, like: Tensor) -> Tensor:
    return torch.as_tensor(setting, dtype=torch.float64, device=like.device).reshape(-1, 1)


def _normalized(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-300)


def _larger(scores: Tensor) -> tuple[Tensor, Tensor]:
    """For each entry, the count and the sum of the strictly larger ones in its row."""
    negated = -scores.double().contiguous()
    ordered = negated.sort(-1).values
    count = torch.searchsorted(ordered, negated)
    return count, -pad(ordered.cumsum(-1), (1, 0)).gather(-1, count)


def _in_top_k(scores: Tensor, top_k: Setting) -> Tensor:
    k = _column(top_k, scores)
    return (_larger(scores)[0] < k) | (k <= 0)


def softmax(logits: Tensor, temperature: Setting = 1.0) -> Tensor:
    return (logits.double() / _column(temperature, logits)).softmax(-1)


def top_k_mask_logits(logits: Tensor, top_k: Setting) -> Tensor:
    return logits.masked_fill(~_in_top_k(logits, top_k), -torch.inf)


def distribution(
    probs: Tensor,
    *,
    top_k: Setting = 0,
    top_p: Setting = 1.0,
    min_p: Setting = 0.0,
    filter_apply_order: str = "top_k_first",
) -> Tensor:
    """What a sampler draws from, and what the renormalising ops return."""
    probs = probs.double()
    kept = _in_top_k(probs, top_k)
    kept &= probs >= _column(min_p, probs) * probs.amax(-1, keepdim=True)
    count, mass = _larger(_normalized(probs if filter_apply_order == "joint" else probs * kept))
    p = _column(top_p, probs)
    return _normalized(probs * (kept & ((mass < p) | (count == 0) | (p >= 1))))


def sampling_from_uniforms(probs: Tensor, uniforms: Tensor, top_p: Setting = 2.0) -> Tensor:
    """`probs` has a row for each output."""
    probs = _normalized(probs.double())
    pivot, mass = torch.zeros_like(probs[:, :1]), torch.ones_like(probs[:, :1])
    tokens, done = pivot.long(), pivot.bool()
    for u in torch.atleast_2d(uniforms):
        sums = (probs * (probs > pivot)).cumsum(-1)
        passed = (sums <= u[:, None] * mass) & (sums < sums[:, -1:])
        tokens = tokens.where(done, passed.sum(-1, keepdim=True))
        pivot = pivot.maximum(probs.gather(1, tokens))
        mass = (probs * (probs > pivot)).sum(-1, keepdim=True)
        done = done | (mass < _column(top_p, probs))
    return tokens[:, 0]
