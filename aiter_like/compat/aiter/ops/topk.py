"""`aiter.ops.topk`: the routers with groups of experts."""

from torch import Tensor

from aiter_like.ops.checks import checked_shape
from aiter_like.ops.moe.routing import moe_route

__all__ = ["biased_grouped_topk", "grouped_topk"]


def grouped_topk(
    gating_output: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    is_softmax: bool = True,
    routed_scaling_factor: float = 1.0,
) -> None:
    if not isinstance(is_softmax, bool):  # older versions took the function's name here
        raise TypeError(f"grouped_topk: is_softmax must be a bool, got {is_softmax!r}")
    moe_route(
        gating_output, checked_shape("grouped_topk", "topk_ids", topk_ids, 2)[1],
        scoring="softmax" if is_softmax else "sigmoid", groups=num_expert_group,
        top_groups=topk_group, renormalize=need_renorm, scale=routed_scaling_factor,
        weights=topk_weights, expert_ids=topk_ids,
    )  # fmt: skip


def biased_grouped_topk(
    gating_output: Tensor,
    correction_bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    moe_route(
        gating_output, checked_shape("biased_grouped_topk", "topk_ids", topk_ids, 2)[1],
        scoring="sigmoid", bias=correction_bias, groups=num_expert_group, top_groups=topk_group,
        renormalize=need_renorm, scale=routed_scaling_factor, weights=topk_weights,
        expert_ids=topk_ids,
    )  # fmt: skip
