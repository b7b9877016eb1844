"""`aiter.dtypes`. `fp8` is the current GPU's own e4m3 format, looked up when it is used."""

import torch

from aiter_like.device import best_device, native_e4m3

fp8: torch.dtype
fp8_e8m0 = torch.float8_e8m0fnu
fp16 = torch.float16
bf16 = torch.bfloat16
fp32 = torch.float32
u8 = torch.uint8
i8 = torch.int8
i16 = torch.int16
i32 = torch.int32
i64 = torch.int64


def __getattr__(name: str) -> torch.dtype:
    if name != "fp8":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return native_e4m3(best_device())
