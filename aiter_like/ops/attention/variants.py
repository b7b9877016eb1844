"""The attention family is a module for each dtype and each of a few widths, so that a first call is
quick. A module also serves narrower heads."""

import torch

VALUE_DIMS = {64: 64, 128: 128, 192: 128, 256: 256, 512: 512}  # by the width of queries and keys

_DTYPES = (torch.bfloat16, torch.float16)
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)

Variant = tuple[torch.dtype, int]

# The module without defines is the commonest variant (csrc/include/params/attention.h).
DEFINES: dict[Variant, tuple[str, ...]] = {
    (dtype, key_dim): (f"AL_ELEMENT={name}", f"AL_KEY_DIM={key_dim}", f"AL_VALUE_DIM={value_dim}")
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
    for key_dim, value_dim in VALUE_DIMS.items()
} | {(torch.bfloat16, 128): ()}


def checked_variant(
    op: str, dtype: torch.dtype, head_dim: int, value_dim: int, out: object = None
) -> Variant:
    """fp8 queries take the module of a 16-bit `out`, and otherwise that of bf16."""
    if dtype not in _DTYPES:
        if dtype not in FP8:
            raise TypeError(f"{op}: q must have dtype bfloat16, float16 or fp8, got {dtype}")
        is_fp16 = isinstance(out, torch.Tensor) and out.dtype == torch.float16
        dtype = torch.float16 if is_fp16 else torch.bfloat16
    if head_dim > 0 and value_dim > 0 and head_dim % 8 == value_dim % 8 == 0:
        for key_width, value_width in VALUE_DIMS.items():
            if head_dim <= key_width and value_dim <= value_width:
                return dtype, key_width
    raise ValueError(
        f"{op}: head_dim and value_dim must be multiples of 8 up to 512, "
        f"got {head_dim} and {value_dim}"
    )
