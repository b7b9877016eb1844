"""Gated activations. docs/ops/experts.md describes them."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from aiter_like.device import native_e4m3
from aiter_like.jit.decorator import compile_ops

Activation = Literal["silu", "gelu", "gelu_tanh", "swigluoai"]


def _native(name: str) -> Callable[..., None]:
    @compile_ops("activation", mutates=("out", "scales"), name=name)
    def gated_activation(
        input: Tensor, out: Tensor, scales: Tensor | None, activation: str, alpha: float | None,
        limit: float | None, interleaved: bool, group_size: int, power_of_two: bool,
    ) -> None: ...  # fmt: skip

    return gated_activation


_silu, _gelu, _gelu_tanh, _swigluoai, _quantized = map(
    _native,
    ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "swigluoai_and_mul", "act_and_mul_quant"),
)


def _new_rows(op: str, input: Tensor, divisor: int = 2, dtype: torch.dtype | None = None) -> Tensor:
    if not isinstance(input, Tensor):
        raise TypeError(f"{op}: input must be a tensor, got {type(input).__name__}")
    if input.dim() == 0:
        raise ValueError(f"{op}: input must have at least one axis")
    return input.new_empty((*input.shape[:-1], input.shape[-1] // divisor), dtype=dtype)


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`silu(input[..., :d]) * input[..., d:]`, computed in fp32 and rounded once.

    input: [..., 2 d], bf16 or fp16, with d a multiple of 8. Rows may be strided.
    out: [..., d], of the same dtype.
    enable_pdl: has no effect. Launches overlap wherever the GPU can do so.
    """
    out = _new_rows("silu_and_mul", input) if out is None else out
    _silu(input, out, None, "silu", None, None, False, 0, False)
    return out


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`silu_and_mul` with the exact GELU."""
    out = _new_rows("gelu_and_mul", input) if out is None else out
    _gelu(input, out, None, "gelu", None, None, False, 0, False)
    return out


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`silu_and_mul` with GELU's approximation by tanh."""
    out = _new_rows("gelu_tanh_and_mul", input) if out is None else out
    _gelu_tanh(input, out, None, "gelu_tanh", None, None, False, 0, False)
    return out


def swigluoai_and_mul(
    input: Tensor,
    out: Tensor | None = None,
    *,
    alpha: float = 1.702,
    limit: float = 7.0,
    interleaved: bool = True,
) -> Tensor:
    """gpt-oss's activation: `g * sigmoid(alpha * g) * (u + 1)`.

    g is the gate, clamped from above to `limit`, and u the up value, clamped from both sides.

    input, out: as in `silu_and_mul`.
    interleaved: gates are the even columns, as in gpt-oss. Otherwise they are the first half.
    """
    out = _new_rows("swigluoai_and_mul", input) if out is None else out
    _swigluoai(input, out, None, "swigluoai", alpha, limit, interleaved, 0, False)
    return out


def act_and_mul_quant(
    input: Tensor,
    activation: Activation = "silu",
    *,
    group_size: int = 128,
    power_of_two: bool = False,
    alpha: float | None = None,
    limit: float | None = None,
    interleaved: bool | None = None,
    out: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A gated activation whose result is quantised to fp8 in groups. Returns `out` and `scales`.

    input: [..., 2 d], bf16 or fp16.
    activation, alpha, limit, interleaved: as in `moe_experts`.
    group_size: 32, 64 or 128 results share a scale, `max(amax, 1e-10)` over the largest fp8 value.
    power_of_two: raises each scale to one. Scales in e8m0 or uint8 always are.
    out: [..., d], either e4m3 format, by default the GPU's own. It holds `result / scale`.
    scales: [..., d / group_size], by default fp32. Two axes may have any strides.
    """
    op = "act_and_mul_quant"
    if scales is None:
        scales = _new_rows(op, input, 2 * max(group_size, 1), torch.float32)
    if out is None:
        out = _new_rows(op, input, 2, native_e4m3(scales.device))
    interleaved = is_interleaved(op, activation, interleaved)
    _quantized(input, out, scales, activation, alpha, limit, interleaved, group_size, power_of_two)
    return out, scales


def is_interleaved(op: str, activation: str, interleaved: bool | None) -> bool:
    """gpt-oss's weights come in both orders, and nothing tells them apart."""
    if interleaved is None and activation == "swigluoai":
        raise ValueError(
            f"{op}: interleaved must be given for 'swigluoai': True if gate and up alternate, as "
            "in gpt-oss's checkpoints, or False if the gates come first"
        )
    return False if interleaved is None else interleaved
