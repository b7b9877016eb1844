"""Our norms and RoPE as providers of vLLM's IR ops. Only an engine that lists them uses them.

A call that they cannot take goes to the next provider in vLLM's list.
"""

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.ir import ops

import aiter_like
from aiter_like.integrations.vllm.step import load_modules

PROVIDER = "aiter_like"
OPS = "rms_norm", "fused_add_rms_norm", "rotary_embedding"

_DTYPES = torch.bfloat16, torch.float16


def install(config: VllmConfig) -> None:
    load_modules("norm", "rope")


def _is_rows(x: Tensor) -> bool:
    return x.dtype in _DTYPES and x.dim() in (2, 3) and x.stride(-1) == 1


def _can_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    has_plain_weight = weight is None or (weight.dtype == x.dtype and weight.dim() == 1)
    return _is_rows(x) and x.shape[-1] <= 1 << 16 and has_plain_weight and variance_size is None


def _can_add_and_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float,
    variance_size: int | None = None,
) -> bool:  # fmt: skip
    is_alike = _is_rows(x_residual) and (x_residual.dtype, x_residual.shape) == (x.dtype, x.shape)
    return is_alike and _can_norm(x, weight, epsilon, variance_size)


def _can_rotate(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor,
    is_neox: bool,
) -> bool:  # fmt: skip
    has_table = cos_sin_cache.dim() == 2 and cos_sin_cache.dtype in (query.dtype, torch.float32)
    is_alike = _is_rows(query) and _is_rows(key) and key.dtype == query.dtype
    return has_table and is_alike and positions.shape == query.shape[:1]


@ops.rms_norm.register_impl(PROVIDER, supports_args=_can_norm)
def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return aiter_like.rmsnorm(x, weight, epsilon)


@ops.fused_add_rms_norm.register_impl(PROVIDER, supports_args=_can_add_and_norm, inplace=True)
def fused_add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    aiter_like.fused_add_rmsnorm(x, x_residual, weight, epsilon)
    return x, x_residual


@ops.rotary_embedding.register_impl(PROVIDER, supports_args=_can_rotate, inplace=True)
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    aiter_like.apply_rope_with_cos_sin_cache_inplace(
        positions, query, key, head_size, cos_sin_cache, is_neox
    )
    return query, key
