"""References for aiter_like.ops.norm. They return fp32, for the caller to round."""

from torch import Tensor
from torch.nn.functional import layer_norm

from aiter_like.testing.reference import rms_norm


def rmsnorm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, residual: Tensor | None = None,
    is_gemma: bool = False,
) -> Tensor:  # fmt: skip
    total = x if residual is None else x.float() + residual.float()
    if weight is None:
        return rms_norm(total, x.new_ones(1), eps)
    return rms_norm(total, weight.float() + 1 if is_gemma else weight, eps)


def layernorm(x: Tensor, gamma: Tensor, beta: Tensor, eps: float = 1e-6) -> Tensor:
    return layer_norm(x.double(), x.shape[-1:], gamma.double(), beta.double(), eps).float()
