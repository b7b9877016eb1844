"""Chooses each token's experts. docs/ops/experts.md describes it."""

from typing import Literal

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.checks import checked_shape

_MAX_CHOICES = 32


@compile_ops("routing", mutates=("weights", "expert_ids"))
def _moe_route(
    logits: Tensor, top_k: int, scoring: str, bias: Tensor | None, groups: int, top_groups: int,
    renormalize: bool, scale: float, is_padding: Tensor | None, weights: Tensor,
    expert_ids: Tensor,
) -> None: ...  # fmt: skip


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    is_padding: Tensor | None = None,
    weights: Tensor | None = None,
    expert_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's best experts, best first. Returns `weights` and `expert_ids`, [tokens, top_k].

    Experts are chosen by score plus `bias`, and weighted by the score alone. Ties go to the lower
    id, and NaN ranks below every number, so a token's ids are always distinct and in range.

    logits: [tokens, experts], fp32, bf16 or fp16, with up to 1,024 experts.
    top_k: up to 32.
    bias: [experts], fp32, bf16 or fp16.
    groups, top_groups: the experts form up to 32 equal groups, and only the `top_groups` best
        compete. A group is worth the sum of its two best with a bias, and its best without.
    renormalize: divides a token's weights by their sum.
    scale: multiplies the weights, after that.
    is_padding: bool [tokens]. Such a token gets ids of -1 and weights of 0, and so costs no expert
        any work.
    weights, expert_ids: where to write, fp32 and int32 or int64. New ids are int32.
    """
    tokens, _ = checked_shape("moe_route", "logits", logits, 2)
    if not isinstance(top_k, int):
        raise TypeError(f"moe_route: top_k must be an int, got {type(top_k).__name__}")
    shape = tokens, min(max(top_k, 0), _MAX_CHOICES)
    if weights is None:
        weights = logits.new_empty(shape, dtype=torch.float32)
    if expert_ids is None:
        expert_ids = logits.new_empty(shape, dtype=torch.int32)
    _moe_route(
        logits, top_k, scoring, bias, groups, top_groups, renormalize, scale, is_padding, weights,
        expert_ids,
    )  # fmt: skip
    return weights, expert_ids
