"""Comparisons and guarded tensors, for the tests, the benchmarks and the demo."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aiter_like.testing.reference import raw

MARKER = 0xFF  # as a byte pattern: NaN in every float type but fnuz, and -1 in the integers


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """||actual - expected|| / ||expected||. NaN if either holds one."""
    norm = torch.linalg.vector_norm
    expected = expected.float()
    return float(norm(actual.float() - expected) / norm(expected).clamp(min=1e-30))


def assert_same_bits(actual: Tensor, expected: Tensor) -> None:
    assert actual.dtype == expected.dtype, f"{actual.dtype} is not {expected.dtype}"
    if not torch.equal(raw(actual), raw(expected)):  # assert_close spends seconds on imports
        torch.testing.assert_close(raw(actual), raw(expected), rtol=0, atol=0)


def assert_rounded_alike(actual: Tensor, expected: Tensor, *, atol: float = 1e-6) -> None:
    """For two roundings of one fp32 computation, done in different orders.

    Nearly all elements must have the same bits. The rest must be neighbours, or within `atol`
    (sums that cancel). Comparing bits also holds untouched elements to what they were.
    """
    assert actual.dtype == expected.dtype, f"{actual.dtype} is not {expected.dtype}"
    assert actual.shape == expected.shape, f"{actual.shape} is not {expected.shape}"
    differs = raw(actual) != raw(expected)
    ours, theirs = raw(actual)[differs], raw(expected)[differs]
    gap = (ours.view(actual.dtype).float() - theirs.view(actual.dtype).float()).abs()
    far = ((ours.int() - theirs.int()).abs() > 1) & ~(gap <= atol)
    assert not far.any(), (
        f"{int(far.sum())} of {actual.numel()} elements are more than a step apart, the first at "
        f"{differs.nonzero()[far][0].tolist()}"
    )
    assert len(ours) <= 2 + actual.numel() // 200, (
        f"{len(ours)} of {actual.numel()} elements differ"
    )


class Guards:
    """Hands out tensors whose every row lies between marker bytes, and checks those afterwards."""

    def __init__(self) -> None:
        self._held: list[tuple[Tensor, tuple[slice, ...]]] = []

    def around(self, values: Tensor, padding: Sequence[int] | None = None) -> Tensor:
        """A strided copy of `values`. `padding` counts elements on each side of each axis."""
        if padding is None:
            padding = [1] * (values.dim() - 1) + [16]
        shape = [size + 2 * pad for size, pad in zip(values.shape, padding, strict=True)]
        whole = values.new_empty(shape)
        whole.view(torch.uint8).fill_(MARKER)
        inside = tuple(slice(pad, size - pad) for size, pad in zip(shape, padding, strict=True))
        raw(whole)[inside] = raw(values)
        self._held.append((whole, inside))
        return whole[inside]

    def assert_intact(self) -> None:
        for whole, inside in self._held:
            outside = raw(whole).clone()
            outside[inside] = MARKER if whole.itemsize == 1 else -1
            assert (outside.view(torch.uint8) == MARKER).all(), "a guard byte was overwritten"


def marked(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """A tensor of marker bytes, for outputs: anything left unwritten shows."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
    raw(tensor).fill_(MARKER if dtype.itemsize == 1 else -1)
    return tensor


def rotary_tables(
    max_positions: int, dim: int, dtype: torch.dtype, device: torch.device | str
) -> tuple[Tensor, Tensor]:
    """cos and sin, [max_positions, dim / 2], at the usual base of 10,000."""
    frequencies = 1e4 ** (-torch.arange(0, dim, 2, dtype=torch.float64, device=device) / dim)
    angles = torch.outer(torch.arange(max_positions, device=device).double(), frequencies)
    return angles.cos().to(dtype), angles.sin().to(dtype)
