"""Inputs for the samplers, and the statistical test of their draws."""

import torch
from torch import Tensor

_CELLS = 12
_SIGNIFICANCE = 1e-5


def random_logits(rows: int, vocabulary: int, device: torch.device | str) -> Tensor:
    return 3 * torch.randn(rows, vocabulary, device=device)


def assert_drawn_from(tokens: Tensor, distribution: Tensor) -> None:
    """A chi-square test that token i came from row i of `distribution`, or all from its one row.

    Laid end to end, a row's probabilities cover [0, 1], and a random point within the drawn token's
    stretch is uniform exactly if the draw is right. That is tested with the tokens in the order of
    position and in the order of probability, which show different faults.
    """
    distribution = torch.atleast_2d(distribution).double()
    tokens = tokens.long().reshape(len(distribution), -1)
    assert ((tokens >= 0) & (tokens < distribution.shape[1])).all(), "a token is out of range"
    drawn = distribution.gather(1, tokens)
    assert (drawn > 0).all(), f"{int((drawn == 0).sum())} tokens should have been filtered out"

    ordered, order = distribution.sort(dim=1, stable=True)
    by_probability = torch.empty_like(ordered).scatter_(1, order, ordered.cumsum(1))
    within = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(0)).to(drawn)
    expected = tokens.numel() / _CELLS
    biases = []
    for name, ends in (("position", distribution.cumsum(1)), ("probability", by_probability)):
        points = ends.gather(1, tokens) - within * drawn
        cells = (points * _CELLS).long().clamp(0, _CELLS - 1).flatten().cpu()
        statistic = ((cells.bincount(minlength=_CELLS) - expected) ** 2 / expected).sum()
        chance = torch.special.gammaincc(torch.tensor((_CELLS - 1) / 2), statistic / 2)
        if not chance > _SIGNIFICANCE:
            biases.append(f"{name} (chi-square {statistic:.0f})")
    assert not biases, f"biased by {' and '.join(biases)}"
