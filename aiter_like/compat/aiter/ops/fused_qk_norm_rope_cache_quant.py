"""`aiter.ops.fused_qk_norm_rope_cache_quant`: DeepSeek-V4's two ops."""

import inspect
from typing import Any

from torch import Tensor

from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.ops.kv_cache import quantize
from aiter_like.ops.kv_cache.quantize import fused_kv_norm_rope_group_quant

__all__ = ["fused_kv_norm_rope_group_quant", "fused_qk_norm_rope_group_quant"]

_OURS = tuple(inspect.signature(quantize.fused_qk_norm_rope_group_quant).parameters)


def fused_qk_norm_rope_group_quant(
    *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Our op of this name. aiter's further arguments, for a sliding-window cache, must be None."""
    further = {name: (value, None) for name, value in kwargs.items() if name not in _OURS}
    further |= {f"argument {i + 1}": (args[i], None) for i in range(len(_OURS), len(args))}
    refuse_unless_default("fused_qk_norm_rope_group_quant", **further)
    ours = {name: value for name, value in kwargs.items() if name in _OURS}
    return quantize.fused_qk_norm_rope_group_quant(*args[: len(_OURS)], **ours)
