"""`flashinfer.norm`. Our own ops have these signatures."""

from aiter_like.compat._unsupported import with_keywords
from aiter_like.ops import norm
from aiter_like.ops.norm import (
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    layernorm_quant,
    rmsnorm_quant,
)

__all__ = [
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "layernorm_quant",
    "rmsnorm",
    "rmsnorm_quant",
]

rmsnorm = with_keywords(norm.rmsnorm, {"backend": "auto"})
