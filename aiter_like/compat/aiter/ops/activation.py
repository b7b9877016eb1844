"""`aiter.ops.activation`. Its results come first."""

from torch import Tensor

from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.ops import activation

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]


def silu_and_mul(out: Tensor, input: Tensor, limit: float = 0.0) -> None:
    refuse_unless_default("silu_and_mul", limit=(limit, 0.0))
    activation.silu_and_mul(input, out)


def gelu_and_mul(out: Tensor, input: Tensor) -> None:
    activation.gelu_and_mul(input, out)


def gelu_tanh_and_mul(out: Tensor, input: Tensor) -> None:
    activation.gelu_tanh_and_mul(input, out)
