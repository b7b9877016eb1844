"""The arithmetic that several families' references share. Everything is fp32."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()


def rotate(x: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> Tensor:
    """Rotates [tokens, heads, d] by angles [tokens, d / 2]."""
    x, cos, sin = x.float(), cos.float()[:, None], sin.float()[:, None]
    a, b = x.chunk(2, -1) if is_neox else (x[..., 0::2], x[..., 1::2])
    turned = (a * cos - b * sin, b * cos + a * sin)
    return torch.cat(turned, -1) if is_neox else torch.stack(turned, -1).flatten(-2)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to `dtype`. Casts to fp8 saturate, which torch's own do not."""
    largest = torch.finfo(dtype).max
    return (x.clamp(-largest, largest) if dtype.itemsize == 1 else x).to(dtype)


def e8m0_scale(byte: Tensor) -> Tensor:
    return torch.exp2(byte.view(torch.uint8).double() - 127).float()


def group_quantize(
    x: Tensor, dtype: torch.dtype, group_size: int, least_amax: float = 1e-8
) -> tuple[Tensor, Tensor]:
    """fp8 values, and the e8m0 byte of the least power of two that brings each group in range."""
    groups = x.float().unflatten(-1, (-1, group_size))
    ratio = groups.abs().amax(-1).clamp(min=least_amax) * (1 / torch.finfo(dtype).max)
    mantissa, exponent = torch.frexp(ratio)
    byte = (exponent + 127 - (mantissa == 0.5).int()).to(torch.uint8)
    return cast(groups / e8m0_scale(byte)[..., None], dtype).flatten(-2), byte


def group_dequantize(quantized: Tensor, scales: Tensor) -> Tensor:
    """`scales` is [..., groups], in fp32 or e8m0."""
    factors = scales if scales.dtype == torch.float32 else e8m0_scale(scales)
    groups = quantized.float().unflatten(-1, (scales.shape[-1], -1))
    return (groups * factors[..., None]).flatten(-2)


def raw(x: Tensor) -> Tensor:
    """`x` as integers of the same width: torch cannot index every fp8 type, nor compare NaN."""
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


def copy_of(x: Tensor) -> Tensor:
    """torch does not copy every one-byte type."""
    return raw(x).clone().view(x.dtype)
