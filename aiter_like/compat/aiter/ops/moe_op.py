"""`aiter.ops.moe_op`."""

import torch
from torch import Tensor

from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.ops.checks import checked_shape
from aiter_like.ops.moe.routing import moe_route

__all__ = ["topk_softmax"]


def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "",
) -> None:
    """`token_expert_indices[t, k]` becomes `k * tokens + t`, whatever the choices are."""
    refuse_unless_default(
        "topk_softmax",
        num_shared_experts=(num_shared_experts, 0),
        shared_expert_scoring_func=(shared_expert_scoring_func, ""),
    )
    tokens, top_k = checked_shape("topk_softmax", "token_expert_indices", token_expert_indices, 2)
    moe_route(
        gating_output, top_k, renormalize=need_renorm, weights=topk_weights, expert_ids=topk_indices
    )
    numbers = torch.arange(top_k * tokens, device=gating_output.device)
    token_expert_indices.copy_(numbers.view(top_k, tokens).T)
