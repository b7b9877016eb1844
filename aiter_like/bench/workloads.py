"""What the rows of the attention families share: lengths, samples and errors."""

from collections.abc import Sequence
from itertools import accumulate, groupby

import torch
from torch import Tensor

from aiter_like.testing.reference import raw

# The most that a peer's error may be. Peers round probabilities to the dtype of the queries.
PEER_ERROR_LIMITS = {2: 0.01, 1: 0.05}  # by that dtype's size

_SAMPLED_TOKENS, _SAMPLED_REQUESTS = 16, 8


def uneven(count: int, low: int, high: int) -> list[int]:
    """Lengths that are spread evenly on a log scale, in a scrambled order."""
    return [int(low * (high / low) ** (i * 37 % count / (count - 1))) for i in range(count)]


def in_words(kv_lens: Sequence[int], q_lens: Sequence[int], *remarks: object) -> str:
    """Such as "64 x 1 on 512 to 8,192 + 1 x 256 on 256": requests x queries on keys."""

    def span(values: Sequence[int]) -> str:
        return " to ".join(f"{value:,}" for value in sorted({min(values), max(values)}))

    kinds = groupby(zip(q_lens, kv_lens, strict=True), lambda request: request[0] > 8)
    groups = [list(zip(*requests, strict=True)) for _, requests in kinds]
    batch = " + ".join(f"{len(q)} x {span(q)} on {span(keys)}" for q, keys in groups)
    return "; ".join(str(part) for part in (batch, *remarks) if part)


def sample(q_lens: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens to check, where float64 is too slow for all: the first, some at random, and the last
    of several requests. Also each one's request, and how many tokens follow it there."""
    ends = torch.tensor(list(accumulate(q_lens)))
    chosen = torch.linspace(0, len(ends) - 1, _SAMPLED_REQUESTS).round().long()
    drawn = torch.randperm(sum(q_lens))[:_SAMPLED_TOKENS]
    tokens = torch.cat([ends.new_zeros(1), drawn, ends[chosen] - 1]).unique()
    requests = torch.bucketize(tokens, ends, right=True)
    return tokens.to(device), requests.to(device), (ends[requests] - 1 - tokens).to(device)


def take(x: Tensor, tokens: Tensor) -> Tensor:
    return raw(x)[tokens].view(x.dtype)


def side_by_side(latent: Tensor, rope: Tensor) -> Tensor:
    return torch.cat([raw(latent), raw(rope)], -1).view(latent.dtype)


def clear_nan(*tensors: Tensor) -> None:
    """The tests' inputs have NaN wherever nothing should be read. Peers read some of that."""
    for x in tensors:
        raw(x).masked_fill_(x.isnan(), 0)


def row_error(actual: Tensor, expected: Tensor) -> float:
    """The root mean square, over the rows, of ||actual - expected|| / ||expected||."""
    difference = actual.double().reshape(expected.shape) - expected
    return float((difference.norm(dim=-1) / expected.norm(dim=-1)).square().mean().sqrt())
