"""`moe_route` in plain torch, in float64."""

import torch
from torch import Tensor


def _best(worth: Tensor, count: int) -> Tensor:
    return worth.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    logits = logits.double()
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    worth = (logits if bias is None else scores + bias).unflatten(1, (groups, -1))
    of_groups = worth.sort(descending=True).values[..., : 1 if bias is None else 2].sum(-1)
    is_out = torch.ones_like(of_groups).scatter(1, _best(of_groups, top_groups), 0).bool()
    ids = _best(worth.masked_fill(is_out[..., None], -torch.inf).flatten(1), top_k)
    weights = scores.gather(1, ids)
    return scale * (weights / weights.sum(1, keepdim=True) if renormalize else weights), ids.int()
