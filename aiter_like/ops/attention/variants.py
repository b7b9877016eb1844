"""The attention family is a module for each dtype and head size, so that a first call is quick."""

import torch

VALUE_DIMS = {64: 64, 128: 128, 192: 128, 256: 256}  # by the width of queries and keys

_DTYPES = (torch.bfloat16, torch.float16)
_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)

Variant = tuple[torch.dtype, int]

# The module without defines is the commonest variant (csrc/include/params/attention.h).
DEFINES: dict[Variant, tuple[str, ...]] = {
    (dtype, key_dim): (f"AL_ELEMENT={name}", f"AL_KEY_DIM={key_dim}", f"AL_VALUE_DIM={value_dim}")
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
    for key_dim, value_dim in VALUE_DIMS.items()
} | {(torch.bfloat16, 128): ()}


def checked_variant(op: str, dtype: torch.dtype, head_dim: int, out: object = None) -> Variant:
    """e4m3 queries take the module of a 16-bit `out`, and otherwise that of bf16."""
    if dtype not in _DTYPES:
        if dtype not in _E4M3:
            raise TypeError(f"{op}: q must have dtype bfloat16, float16 or e4m3, got {dtype}")
        is_fp16 = isinstance(out, torch.Tensor) and out.dtype == torch.float16
        dtype = torch.float16 if is_fp16 else torch.bfloat16
    head_dim = int(head_dim)  # a trace may have made it symbolic
    if head_dim not in VALUE_DIMS:
        raise ValueError(f"{op}: q must have a head_dim of 64, 128, 192 or 256, got {head_dim}")
    return dtype, head_dim
