"""Gated activations in plain torch, in float64."""

import torch
from torch import Tensor
from torch.nn.functional import gelu


def gated(
    input: Tensor,
    activation: str = "silu",
    *,
    alpha: float | None = None,
    limit: float | None = None,
    interleaved: bool | None = False,
) -> Tensor:
    x = input.double()
    gate, up = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    if is_oai := activation == "swigluoai":
        alpha, limit = alpha or 1.702, limit or 7
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation.startswith("gelu"):
        return gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up
    return gate * torch.sigmoid((alpha or 1) * gate) * (up + is_oai)
