"""RMSNorm and LayerNorm, with FlashInfer's signatures. docs/ops/norm.md has the limits.

In every op `input` is [tokens, width] or [tokens, heads, width], bf16, fp16 or fp32, with any
strides but 1 on the last axis. Arithmetic is fp32, rounded once. `enable_pdl` is a hint that
changes nothing: launches always overlap on GPUs that can do so.
"""

from functools import partial

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops


def _rmsnorm(
    input: Tensor, weight: Tensor | None, out: Tensor, eps: float, is_gemma: bool
) -> None: ...


def _fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor | None, eps: float, is_gemma: bool
) -> None: ...


def _rmsnorm_quant(
    input: Tensor, residual: Tensor | None, weight: Tensor | None, out: Tensor,
    scale: Tensor | None, scale_value: float, eps: float,
) -> None: ...  # fmt: skip


_to_out = partial(compile_ops, "norm", mutates=("out",), in_place=[("out", "input")])
_in_place = partial(compile_ops, "norm", mutates=("input", "residual"))
_plain, _gemma = _to_out()(_rmsnorm), _to_out(name="gemma_rmsnorm")(_rmsnorm)
_add = _in_place()(_fused_add_rmsnorm)
_gemma_add = _in_place(name="gemma_fused_add_rmsnorm")(_fused_add_rmsnorm)
_quant = compile_ops("norm", mutates=("out",))(_rmsnorm_quant)
_add_quant = _in_place(mutates=("residual", "out"), name="fused_add_rmsnorm_quant")(_rmsnorm_quant)


@_to_out()
def _layernorm(input: Tensor, gemma: Tensor, beta: Tensor, out: Tensor, eps: float) -> None: ...


@compile_ops("norm", mutates=("out",))
def _layernorm_quant(
    input: Tensor, gemma: Tensor, beta: Tensor, out: Tensor, scale: Tensor | None,
    scale_value: float, eps: float,
) -> None: ...  # fmt: skip


def tensor_or_value(scale: float | Tensor | None) -> tuple[Tensor | None, float]:
    """A scale as a stub's two parameters. None is 1."""
    return (scale, 1.0) if scale is None or isinstance(scale, Tensor) else (None, scale)


def rmsnorm(
    input: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """`input * rsqrt(mean(input^2) + eps) * weight`, over the last axis.

    weight: [width], in the input's dtype or fp32; 16-bit is also fine for an fp32 input. None is 1.
    out: like `input`, and may be `input` itself.
    """
    if out is None:
        out = torch.empty_like(input)
    _plain(input, weight, out, eps, False)
    return out


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """`rmsnorm` with `1 + weight` for the weight."""
    if out is None:
        out = torch.empty_like(input)
    _gemma(input, weight, out, eps, True)
    return out


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """In place: `residual` becomes the sum of the two, and `input` the `rmsnorm` of that sum.

    The norm sees the sum before it is rounded.
    """
    _add(input, residual, weight, eps, False)


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`fused_add_rmsnorm` with `1 + weight` for the weight."""
    _gemma_add(input, residual, weight, eps, True)


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor | None,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`out` becomes `rmsnorm(input, weight) / scale`, saturated to its range.

    out: the input's shape, in any e4m3 or e5m2 format.
    scale: a float, or one fp32 element on the device.
    """
    _quant(input, None, weight, out, *tensor_or_value(scale), eps)


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`residual` becomes the sum of the two, and `out` its `rmsnorm_quant`. `input` is kept."""
    if residual is None:
        raise TypeError("fused_add_rmsnorm_quant: residual must be a tensor, got NoneType")
    _add_quant(input, residual, weight, out, *tensor_or_value(scale), eps)


def layernorm(
    input: Tensor, gemma: Tensor, beta: Tensor, eps: float = 1e-6, *, out: Tensor | None = None
) -> Tensor:
    """`(input - mean) * rsqrt(variance + eps) * gemma + beta`, with the biased variance.

    gemma, beta: [width], both fp32 or both of the input's dtype. The spelling is FlashInfer's.
    """
    if out is None:
        out = torch.empty_like(input)
    _layernorm(input, gemma, beta, out, eps)
    return out


def layernorm_quant(
    out: Tensor,
    input: Tensor,
    gemma: Tensor,
    beta: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`out` becomes `layernorm(input, gemma, beta) / scale`, as in `rmsnorm_quant`."""
    _layernorm_quant(input, gemma, beta, out, *tensor_or_value(scale), eps)
