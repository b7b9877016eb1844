from functools import partial

import torch

import aiter_like
from aiter_like.testing import assert_rounded_alike, assert_same_bits
from aiter_like.testing.norm import reference
from aiter_like.testing.reference import cast
from aiter_like.testing.selftest import Checks


def _norms(device: torch.device, dtype: torch.dtype, width: int) -> None:
    x, residual = torch.randn(2, 9, width, dtype=dtype, device=device)
    weight, bias = torch.randn(2, width, dtype=dtype, device=device)
    normed = reference.rmsnorm(x, weight)
    assert_rounded_alike(aiter_like.rmsnorm(x, weight), normed.to(dtype))
    assert_rounded_alike(
        aiter_like.layernorm(x, weight, bias), reference.layernorm(x, weight, bias).to(dtype)
    )
    for fp8 in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        quantized = torch.empty_like(x, dtype=fp8)
        aiter_like.rmsnorm_quant(quantized, x, weight, 0.25)
        assert_rounded_alike(quantized, cast(normed * 4, fp8))
    total, normed = x + residual, reference.rmsnorm(x, weight, residual=residual)
    aiter_like.fused_add_rmsnorm(x, residual, weight)
    assert_same_bits(residual, total)
    assert_rounded_alike(x, normed.to(dtype))


def checks(device: torch.device) -> Checks:
    for dtype, width in ((torch.bfloat16, 7168), (torch.float16, 128), (torch.bfloat16, 20001)):
        yield f"{dtype}, {width} wide", partial(_norms, device, dtype, width)
