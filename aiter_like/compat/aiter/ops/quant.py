"""`aiter.ops.quant`."""

import torch
from torch import Tensor

from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.ops.kv_cache.quantize import dynamic_per_group_scaled_quant

__all__ = ["dynamic_per_group_scaled_quant", "per_group_quant_hip"]


def per_group_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    group_size: int = 128,
    transpose_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """`dynamic_per_group_scaled_quant` into new tensors: the values and their scales."""
    refuse_unless_default("per_group_quant_hip", scale=(scale, None))
    quantized = x.new_empty(x.shape, dtype=quant_dtype)
    scales = x.new_empty((*x.shape[:-1], x.shape[-1] // max(group_size, 1)), dtype=scale_type)
    dynamic_per_group_scaled_quant(
        quantized, x, scales, group_size, transpose_scale, num_rows, num_rows_factor
    )
    return quantized, scales
