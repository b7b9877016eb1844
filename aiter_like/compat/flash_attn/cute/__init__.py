"""flash-attention 4's forward functions."""

from aiter_like.compat.flash_attn.cute import interface
from aiter_like.compat.flash_attn.cute.interface import (
    TensorwiseScales,
    flash_attn_func,
    flash_attn_varlen_func,
)

__all__ = ["TensorwiseScales", "flash_attn_func", "flash_attn_varlen_func", "interface"]
