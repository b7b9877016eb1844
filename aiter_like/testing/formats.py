"""Encoders and a decoder for the four-bit formats, from their definitions, in float64."""

import torch
from torch import Tensor

from aiter_like.testing.reference import raw

FP4, E4M3, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e8m0fnu
MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _nearest(x: Tensor, grid: Tensor) -> Tensor:
    """The index in a rising `grid` of what is nearest to each x, the even one on a tie."""
    middles = (grid[1:] + grid[:-1]) / 2
    below, above = (
        torch.bucketize(x.contiguous(), middles, right=right) for right in (False, True)
    )
    return torch.where(below % 2 == 0, below, above)


def _encode(groups: Tensor, scales: Tensor) -> Tensor:
    """A group whose scale is NaN gets codes of 0."""
    ratios = groups / scales[..., None]
    codes = (
        _nearest(ratios.abs().nan_to_num(0), ratios.new_tensor(MAGNITUDES)) + 8 * groups.signbit()
    )
    codes = codes.masked_fill(scales.isnan()[..., None], 0).flatten(-2)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(FP4)


def quantize_mxfp4(x: Tensor, least_amax: float = 0) -> tuple[Tensor, Tensor]:
    """float4 values, and an e8m0 scale for each 32."""
    groups = x.double().unflatten(-1, (-1, 32))
    amax = groups.abs().amax(-1).clamp(min=least_amax)
    mantissa, exponent = torch.frexp(amax / 6)
    byte = (exponent + 127 - (mantissa == 0.5).int()).clamp(min=1)
    scales = byte.masked_fill(~amax.isfinite(), 255).to(torch.uint8).view(E8M0)
    return _encode(groups, decode(scales)), scales


def quantize_nvfp4(
    x: Tensor, scale: float | Tensor = 1.0, *, rounds_up: bool = False
) -> tuple[Tensor, Tensor]:
    """float4 values, and an e4m3 scale for each 16. `scale` broadcasts against the scales."""
    groups = x.double().unflatten(-1, (-1, 16))
    exact = groups.abs().amax(-1) / 6 / scale
    grid = decode(torch.arange(127, dtype=torch.uint8, device=x.device).view(E4M3))
    byte = torch.bucketize(exact.contiguous(), grid) if rounds_up else _nearest(exact, grid)
    scales = byte.clamp(1, 126).masked_fill(~exact.isfinite(), 127).to(torch.uint8).view(E4M3)
    return _encode(groups, decode(scales) * scale), scales


def decode(x: Tensor) -> Tensor:
    """Any stored numbers in float64. float4 becomes twice as wide, and uint8 is e8m0."""
    if x.dtype == FP4:
        codes = torch.stack([raw(x) & 15, raw(x) >> 4], -1).flatten(-2).long()
        magnitudes = torch.tensor(MAGNITUDES, dtype=torch.float64, device=x.device)
        return torch.cat([magnitudes, -magnitudes])[codes]
    if x.dtype in (E8M0, torch.uint8):
        power = ((raw(x).long() + 1023 - 127) << 52).view(torch.float64)
        return power.masked_fill(raw(x) == 255, torch.nan)
    return x.float().double()


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    """Each value times its group's scale, in float64. The groups may have two axes."""
    factors = decode(scales).flatten(values.dim() - 1)
    return (decode(values).unflatten(-1, (factors.shape[-1], -1)) * factors[..., None]).flatten(-2)
