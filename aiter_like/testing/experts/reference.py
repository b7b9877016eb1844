"""`moe_experts` and `gemm_fp8` in plain torch, in float64."""

from typing import Any

import torch
from torch import Tensor

from aiter_like.testing.activation.reference import gated
from aiter_like.testing.reference import cast


def quantize_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """fp8 values, and an fp32 scale for each 128."""
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1).clamp(min=1e-10) / torch.finfo(dtype).max
    return cast(groups / scales[..., None], dtype).flatten(-2), scales


def _rows(x: Tensor, scales: Tensor | None) -> Tensor:
    return x.double() if scales is None else x.double() * scales.repeat_interleave(128, -1)


def _blocks(w: Tensor, scales: Tensor | None) -> Tensor:
    return _rows(w, None if scales is None else scales.repeat_interleave(128, 0)[: len(w)])


def gemm_fp8(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *, bias: Tensor | None = None
) -> Tensor:
    return _rows(a, a_scale) @ _blocks(b, b_scale).T + (0 if bias is None else bias)


def moe_experts(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    expert_ids: Tensor,
    *,
    x_scale: Tensor | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    first_expert: int = 0,
    num_experts: int | None = None,
    rounds_to: torch.dtype | None = None,
    **gating: Any,
) -> Tensor:
    """With `rounds_to` it quantises and rounds where the op does. Without, nothing is rounded."""

    def rounded(values: Tensor) -> Tensor:
        return values.to(rounds_to).double() if rounds_to else values

    def operand(values: Tensor) -> Tensor:
        is_quantized = rounds_to and w1.itemsize == 1
        return _rows(*quantize_rows(values, w1.dtype)) if is_quantized else rounded(values)

    def product(
        rows: Tensor, e: int, w: Tensor, scales: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        result = rounded(rows @ _blocks(w[e], None if scales is None else scales[e]).T)
        return result if bias is None else rounded(result + bias[e])

    x = operand(x.double()) if x_scale is None else _rows(x, x_scale)
    out = torch.zeros_like(x)
    for expert in expert_ids.unique().tolist():
        if 0 <= (e := expert - first_expert) < len(w1):
            tokens, choices = (expert_ids == expert).nonzero(as_tuple=True)
            inner = operand(gated(product(x[tokens], e, w1, w1_scale, w1_bias), **gating))
            results = product(inner, e, w2, w2_scale, w2_bias)
            out.index_add_(0, tokens, results * weights[tokens, choices, None])
    return out
