"""`aiter.fused_moe`, for 16-bit weights and for fp8 ones in blocks of 128 x 128."""

import torch
from torch import Tensor

from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.compat.aiter.ops.enum import ActivationType, QuantType
from aiter_like.ops.activation import Activation
from aiter_like.ops.checks import require_tensors
from aiter_like.ops.moe.experts import moe_experts
from aiter_like.ops.moe.routing import moe_route

__all__ = ["fused_moe", "fused_topk"]

_ACTIVATIONS: dict[int, Activation] = {
    ActivationType.Silu: "silu",
    ActivationType.Gelu: "gelu",
    ActivationType.Swiglu: "swigluoai",
}
_BLOCK_SCALED = QuantType.per_1x128, QuantType.per_128x128


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return moe_route(
        gating_output, topk, renormalize=renormalize, weights=topk_weights, expert_ids=topk_ids
    )


def _in_blocks(scale: Tensor | None, w: Tensor) -> Tensor | None:
    """aiter also takes an expert's scales as one row."""
    shape = len(w), w.shape[1] // 128, w.shape[2] // 128
    fits = scale is not None and scale.dim() < 3 and scale.numel() == shape[0] * shape[1] * shape[2]
    return scale.view(shape) if scale is not None and fits else scale


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    *,
    output: Tensor | None = None,
) -> Tensor:
    """`moe_experts`, on weights in a checkpoint's order, which is what our `shuffle_weight` gives.

    `block_size_M`, `moe_sorting_dispatch_policy` and `splitk` only tune aiter's kernels.
    """
    refuse_unless_default(
        "fused_moe",
        doweight_stage1=(doweight_stage1, False),
        a2_scale=(a2_scale, None),
        hidden_pad=(hidden_pad, 0),
        intermediate_pad=(intermediate_pad, 0),
    )
    require_tensors(
        "fused_moe",
        hidden_states=(hidden_states, 2),
        w1=(w1, 3),
        w2=(w2, 3),
        topk_ids=(topk_ids, 2),
    )
    if activation not in _ACTIVATIONS:
        raise NotImplementedError(
            f"fused_moe: activation must be Silu, Gelu or Swiglu, got {activation!r}"
        )
    if quant_type not in (_BLOCK_SCALED if w1.dtype.itemsize == 1 else [QuantType.No]):
        raise NotImplementedError(
            "fused_moe: quant_type must be No for 16-bit weights, and per_1x128 or per_128x128 for "
            f"fp8 ones, got {quant_type!r} for {w1.dtype}"
        )
    if any(getattr(w, "is_shuffled", False) for w in (w1, w2)):
        raise ValueError(
            "fused_moe: w1 and w2 must be in a checkpoint's order, but are marked is_shuffled; "
            "take shuffle_weight from aiter_like.compat.aiter.ops.shuffle"
        )
    if output is None:
        default = torch.bfloat16 if hidden_states.dtype.itemsize == 1 else hidden_states.dtype
        output = hidden_states.new_empty(hidden_states.shape, dtype=dtype or default)
    if num_local_tokens is not None:
        rows = torch.arange(len(topk_ids), device=topk_ids.device)[:, None]
        topk_ids = topk_ids.where(rows < num_local_tokens.flatten()[0], -1)
    bias1, bias2 = (None if bias is None else bias.to(output.dtype) for bias in (bias1, bias2))
    places = None if expert_mask is None else expert_mask.cumsum(0) * expert_mask - 1
    return moe_experts(
        hidden_states, w1, w2, topk_weight, topk_ids, x_scale=a1_scale,
        w1_scale=_in_blocks(w1_scale, w1), w2_scale=_in_blocks(w2_scale, w2), w1_bias=bias1,
        w2_bias=bias2, activation=_ACTIVATIONS[activation], limit=swiglu_limit or None,
        interleaved=False, expert_map=places, out=output,
    )  # fmt: skip
