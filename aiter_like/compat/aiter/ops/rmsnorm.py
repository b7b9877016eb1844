"""`aiter.ops.rmsnorm`. Its `rmsnorm` and `rmsnorm_quant` differ from FlashInfer's, and from ours.

In the quantising forms `scale` is an **output**: [tokens, 1], or [tokens, groups] with a
`group_size`; fp32, or e8m0 for powers of two. `out` is int8 or either e4m3 format.
"""

from torch import Tensor

from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.jit.decorator import compile_ops
from aiter_like.ops import norm

__all__ = [
    "add_rmsnorm",
    "add_rmsnorm_quant",
    "rms_norm",
    "rmsnorm",
    "rmsnorm2d_fwd",
    "rmsnorm2d_fwd_with_add",
    "rmsnorm2d_fwd_with_add_dynamicquant",
    "rmsnorm2d_fwd_with_dynamicquant",
    "rmsnorm_quant",
]

_IN_PLACE = [(a, b) for a in ("out", "residual_out") for b in ("input", "residual_in")]


@compile_ops("norm", mutates=("out", "residual_out"), in_place=_IN_PLACE)
def _add_rmsnorm(
    input: Tensor, residual_in: Tensor, weight: Tensor, out: Tensor, residual_out: Tensor,
    epsilon: float, gemma_norm: bool,
) -> None: ...  # fmt: skip


@compile_ops("norm", mutates=("out", "residual_out", "scale"), in_place=_IN_PLACE)
def _rmsnorm_dynamic_quant(
    input: Tensor, residual_in: Tensor | None, weight: Tensor, out: Tensor,
    residual_out: Tensor | None, scale: Tensor, epsilon: float, group_size: int,
    shuffle_scale: bool, gemma_norm: bool,
) -> None: ...  # fmt: skip


def rmsnorm(
    out: Tensor, input: Tensor, weight: Tensor, epsilon: float, gemma_norm: bool = False
) -> None:
    (norm.gemma_rmsnorm if gemma_norm else norm.rmsnorm)(input, weight, epsilon, out)


def rms_norm(
    input: Tensor, weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int = 0
) -> Tensor:
    refuse_unless_default("rms_norm", use_model_sensitive_rmsnorm=(use_model_sensitive_rmsnorm, 0))
    if input.dim() in (2, 3):
        return norm.rmsnorm(input, weight, epsilon)
    return norm.rmsnorm(input.reshape(-1, input.shape[-1]), weight, epsilon).view(input.shape)


rmsnorm2d_fwd = rms_norm


def add_rmsnorm(
    out: Tensor, input: Tensor, residual_in: Tensor, residual_out: Tensor, weight: Tensor,
    epsilon: float, gemma_norm: bool = False,
) -> None:  # fmt: skip
    _add_rmsnorm(input, residual_in, weight, out, residual_out, epsilon, gemma_norm)


def rmsnorm2d_fwd_with_add(
    out: Tensor, input: Tensor, residual_in: Tensor, residual_out: Tensor, weight: Tensor,
    epsilon: float, gemma_norm: bool = False, use_model_sensitive_rmsnorm: int = 0,
) -> None:  # fmt: skip
    refuse_unless_default(
        "rmsnorm2d_fwd_with_add", use_model_sensitive_rmsnorm=(use_model_sensitive_rmsnorm, 0)
    )
    add_rmsnorm(out, input, residual_in, residual_out, weight, epsilon, gemma_norm)


def rmsnorm_quant(
    out: Tensor, input: Tensor, scale: Tensor, weight: Tensor, epsilon: float, group_size: int = 0,
    shuffle_scale: bool = False, gemma_norm: bool = False,
) -> None:  # fmt: skip
    _rmsnorm_dynamic_quant(
        input, None, weight, out, None, scale, epsilon, group_size, shuffle_scale, gemma_norm
    )


def add_rmsnorm_quant(
    out: Tensor, input: Tensor, residual_in: Tensor, residual_out: Tensor, scale: Tensor,
    weight: Tensor, epsilon: float, group_size: int = 0, shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:  # fmt: skip
    _rmsnorm_dynamic_quant(
        input, residual_in, weight, out, residual_out, scale, epsilon, group_size, shuffle_scale,
        gemma_norm,
    )  # fmt: skip


def rmsnorm2d_fwd_with_dynamicquant(
    out: Tensor, input: Tensor, yscale: Tensor, weight: Tensor, epsilon: float,
    use_model_sensitive_rmsnorm: int = 0, group_size: int = 0, shuffle_scale: bool = False,
) -> None:  # fmt: skip
    refuse_unless_default(
        "rmsnorm2d_fwd_with_dynamicquant",
        use_model_sensitive_rmsnorm=(use_model_sensitive_rmsnorm, 0),
    )
    rmsnorm_quant(out, input, yscale, weight, epsilon, group_size, shuffle_scale)


def rmsnorm2d_fwd_with_add_dynamicquant(
    out: Tensor, input: Tensor, residual_in: Tensor, residual_out: Tensor, yscale: Tensor,
    weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int = 0, group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:  # fmt: skip
    refuse_unless_default(
        "rmsnorm2d_fwd_with_add_dynamicquant",
        use_model_sensitive_rmsnorm=(use_model_sensitive_rmsnorm, 0),
    )
    add_rmsnorm_quant(
        out, input, residual_in, residual_out, yscale, weight, epsilon, group_size, shuffle_scale
    )
