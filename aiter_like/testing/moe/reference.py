"""The MoE all-to-all in one process. Lists are indexed by rank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aiter_like.testing.reference import raw


def targets(experts: Tensor, ep_size: int, num_experts: int) -> Tensor:
    """[tokens, ep_size]: whether the rank holds one of the token's experts."""
    shares = torch.arange(num_experts, device=experts.device).tensor_split(ep_size)
    return torch.stack([torch.isin(experts, share).any(-1) for share in shares], -1)


def dispatch(goes_to: Tensor, payload: Tensor, target: int) -> Tensor:
    """The rows of one source's payload that arrive at `target`."""
    return raw(payload)[goes_to[:, target]].view(payload.dtype)


def combine(goes_to: Tensor, payloads: Sequence[Tensor], source: int) -> Tensor:
    """What `source` gets from every rank's [ep_size, rows, hidden]."""
    total = payloads[0].new_zeros((len(goes_to), payloads[0].shape[-1]), dtype=torch.float32)
    for went, payload in zip(goes_to.T, payloads, strict=True):
        total[went] += payload[source, : int(went.sum())].float()
    return total.to(payloads[0].dtype)
