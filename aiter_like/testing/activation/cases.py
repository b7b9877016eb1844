"""Comparisons for the gated activations."""

from typing import Any

import torch
from torch import Tensor

from aiter_like.ops.activation import act_and_mul_quant
from aiter_like.testing.activation import reference
from aiter_like.testing.reference import e8m0_scale


def assert_activation_matches(actual: Tensor, input: Tensor, *args: Any, **options: Any) -> None:
    """To one rounding. GELU's far tail is a difference of numbers near 1, as it is in torch."""
    expected, rounding = reference.gated(input, *args, **options), torch.finfo(input.dtype).eps / 2
    assert actual.dtype == input.dtype
    torch.testing.assert_close(
        actual.double(), expected, rtol=1.01 * rounding, atol=1e-5, equal_nan=True
    )


def run_and_check_quantized(input: Tensor, activation: Any = "silu", **options: Any) -> None:
    out, scales = act_and_mul_quant(input, activation, **options)
    gating = {name: options.get(name) for name in ("alpha", "limit", "interleaved")}
    groups = reference.gated(input, activation, **gating).unflatten(-1, (scales.shape[-1], -1))
    least = groups.abs().amax(-1).clamp(min=1e-10) / torch.finfo(out.dtype).max
    factors = (scales if scales.dtype == torch.float32 else e8m0_scale(scales)).double()
    if options.get("power_of_two") or scales.dtype != torch.float32:
        assert (factors.frexp().mantissa == 0.5).all(), "a scale is no power of two"
        assert ((factors / least - 1.5).abs() < 0.5001).all(), "a scale is not the least that fits"
    else:
        torch.testing.assert_close(factors, least, rtol=1e-5, atol=0)
    expected = (groups / factors[..., None]).flatten(-2)
    torch.testing.assert_close(out.double(), expected, rtol=1.001 / 16, atol=2e-3)
